"""Picks a framework by the type of q. One that is not imported yet cannot have made it."""

import sys
from typing import Any

import numpy as np

from . import _numpy
from ._native import Array


def frontend_of(q: Array) -> Any:
    if _numpy.is_tensor(q):
        from . import _torch

        return _torch
    if isinstance(q, np.ndarray):
        return _numpy
    if "jax" in sys.modules and isinstance(q, sys.modules["jax"].Array):
        from . import _jax

        return _jax
    raise TypeError(
        f"flashway: q is a {type(q).__name__}; "
        "expected a NumPy array, a PyTorch tensor or a JAX array"
    )


def eager_frontend_of(q: Array) -> Any:
    """For the tools, which read values at once. NumPy views a JAX array without a copy."""
    return frontend_of(q) if _numpy.is_tensor(q) else _numpy


class AnyArrays:
    """The NumPy frontend, for a mask that may hold tensors."""

    SHARDS = False
    arange = staticmethod(_numpy.arange)
    autocast = staticmethod(_numpy.autocast)
    is_integer = staticmethod(_numpy.is_integer)
    seed_words = staticmethod(_numpy.seed_words)

    def asarray(self, name: str, value: Array) -> Array:
        return _numpy.asarray(name, value.numpy() if _numpy.is_tensor(value) else value)
