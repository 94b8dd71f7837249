"""The extension module. native/module.cc lists its functions, which release the GIL to work."""

import importlib
from typing import Any

import numpy as np

from .pytrees import Node

Array = Any
"""A NumPy array, a PyTorch tensor or a JAX array."""

library: Any = importlib.import_module("flashway._kernels")
library.use_types(np.ndarray, Node)
CacheFull: type[RuntimeError] = library.CacheFull


def type_name(dtype: object) -> str:
    """The same for every framework, such as "bfloat16"."""
    return str(dtype).removeprefix("torch.")


def active_target() -> str:
    """The name of the instruction set that calls run on, such as "AVX2"."""
    return str(library.active_target())
