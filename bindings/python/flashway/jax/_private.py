"""All that this package takes from JAX's private modules."""

from collections.abc import Callable
from typing import Any

from jax._src import dispatch, xla_bridge
from jax._src.lax import lax


def canonical_precision(request: Any) -> Any:
    """None, a pair of `Precision` or an algorithm, as JAX's own matmuls read the argument."""
    return lax.canonicalize_precision(request)


def mark_as_needing_devices(primitive: Any) -> None:
    """A lowering that uses custom_partitioning needs to know the devices."""
    dispatch.prim_requires_devices_during_lowering.add(primitive)


def run_eagerly(primitive: Any, *operands: Any, **parameters: Any) -> Any:
    """Compiles and runs a primitive as JAX does its own, which `debug_nans` relies on."""
    return dispatch.apply_primitive(primitive, *operands, **parameters)


def when_cpu_starts(callback: Callable[[], None]) -> None:
    """Calls back once the CPU back end runs, without starting it. Early JAX 0.10 calls at once."""
    if not hasattr(xla_bridge, "register_backend_initialization_hook"):
        callback()
        return
    xla_bridge.register_backend_initialization_hook(
        lambda backend: callback() if backend.platform == "cpu" else None
    )


def is_for_export(context: Any) -> bool:
    """Whether a lowering is for `jax.export`, whose result must run without this library."""
    return bool(context.module_context.lowering_parameters.for_export)
