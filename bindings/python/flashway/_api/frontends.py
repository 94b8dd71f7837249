"""Picks a framework by the type of q. A framework that is not imported cannot have made q."""

import sys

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
    if numpy_frontend.is_tensor(q):
        import flashway.torch._frontend as torch_frontend

        return torch_frontend
    return numpy_frontend


class AnyArrays:
    """The NumPy frontend, for a mask that may hold tensors."""

    SHARDS = False
    arange = staticmethod(numpy_frontend.arange)
    autocast = staticmethod(numpy_frontend.autocast)
    float32_precision = staticmethod(numpy_frontend.float32_precision)
    is_integer = staticmethod(numpy_frontend.is_integer)
    seed_words = staticmethod(numpy_frontend.seed_words)
    settings = staticmethod(numpy_frontend.settings)

    def asarray(self, name: str, value: Array) -> Array:
        return numpy_frontend.asarray(
            name, value.numpy() if numpy_frontend.is_tensor(value) else value
        )
