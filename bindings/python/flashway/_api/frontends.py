"""Picks a framework by the type of q. A framework that is not imported cannot have made q."""

import sys
from types import SimpleNamespace
from typing import Any

import numpy as np

from .._core import numpy_frontend
from .._core.call import EagerFrontend, RunningFrontend
from .._core.native import Array


def frontend_of(q: Array) -> RunningFrontend:
    if numpy_frontend.is_tensor(q):
        import flashway.torch._frontend as torch_frontend  # A relative import takes far longer.

        return torch_frontend
    if isinstance(q, np.ndarray):
        return numpy_frontend
    if "jax" in sys.modules and isinstance(q, sys.modules["jax"].Array):
        from ..jax import _frontend as jax_frontend

        return jax_frontend
    raise TypeError(
        f"flashway: q is a {type(q).__name__}; "
        "expected a NumPy array, a PyTorch tensor or a JAX array"
    )


def eager_frontend_of(q: Array) -> EagerFrontend:
    """For the tools, which read values at once. NumPy views a JAX array without a copy."""
    return frontend_of(q) if numpy_frontend.is_tensor(q) else numpy_frontend  # type: ignore[return-value]


ANY_ARRAYS: Any = SimpleNamespace(**vars(numpy_frontend))
"""The NumPy frontend, for a mask or a list that may also hold tensors."""
ANY_ARRAYS.asarray = lambda _, x: np.asarray(x.numpy() if numpy_frontend.is_tensor(x) else x)
