"""Compiles the primitive: to a call of the kernels through XLA's FFI, or to plain operations."""

import contextlib
import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental.custom_partitioning import custom_partitioning
from jax.interpreters import mlir
from jax.sharding import NamedSharding

from .._core import codes, native
from .._core.native import Array
from .._core.stats import count_fallback
from . import _private
from ._primitive import NO_KEYS, TANGENT, Step, primitive
from ._sharding import Shape
from ._unfused import run_unfused


@functools.cache
def _register_handler() -> None:
    try:
        jax.ffi.register_ffi_target(primitive.name, native.library.xla_handler())
    except RuntimeError as error:
        raise RuntimeError(
            f"flashway: this build cannot serve the jaxlib of JAX {jax.__version__}; "
            f"install the newest of both. XLA says: {error}"
        ) from None


def _offer_handler() -> None:
    """A refusal must not stop the back end. It is raised again when a call is compiled."""
    with contextlib.suppress(RuntimeError):
        _register_handler()


def _call_handler(step: Step, shapes: Sequence[Shape], operands: Sequence[Array]) -> Any:
    types = [
        jax.ShapeDtypeStruct(shape, dtype)
        for shape, (_, dtype) in zip(shapes, step.results, strict=True)
    ]
    operands = list(operands)
    if step.step == codes.Step.BACKWARD:
        lse = operands[step.arrays + 1]
        operands[step.arrays + 1] = jnp.where(lse == NO_KEYS, -jnp.inf, lse)
    results = jax.ffi.ffi_call(primitive.name, types)(
        *operands,
        step=np.int64(step.step),
        wanted=np.int64(step.wanted),
        mapped=np.int64(step.mapped),
        code=np.array(step.code, np.int64),
        reals=np.array(step.reals, np.float64),
    )
    if step.step == codes.Step.FORWARD:
        return [results[0], jnp.where(results[1] == -jnp.inf, NO_KEYS, results[1])]
    return list(results)


def _partition(step: Step, mesh: Any, operands: Sequence[Any], _results: Any) -> Any:
    split = step.split(operands)
    specs = split.follow([x.sharding.spec for x in operands], mesh)
    shardings = [NamedSharding(mesh, spec) for spec in specs]
    of_operands, of_results = shardings[: len(operands)], shardings[len(operands) :]

    def on_shard(*shards: Array) -> Any:
        shapes = [
            sharding.shard_shape(shape)
            for sharding, (shape, _) in zip(of_results, step.results, strict=True)
        ]
        results = _call_handler(step, shapes, shards)
        return list(map(split.summed, results, specs[len(operands) :]))

    return mesh, on_shard, of_results, tuple(of_operands)


def _lower_unfused(context: Any, *operands: Any, step: Step) -> Any:
    function = functools.partial(run_unfused, step)
    return mlir.lower_fun(function, multiple_results=True)(context, *operands)


def _lower_for_cpu(context: Any, *operands: Any, step: Step) -> Any:
    if step.step == TANGENT:
        return _lower_unfused(context, *operands, step=step)
    if step.portable_pairs and _private.is_for_export(context):
        count_fallback("export")
        return _lower_unfused(context, *operands, step=step)
    jax.devices("cpu")  # A handler that is refused before the back end starts would stop it.
    _register_handler()

    def whole(*arrays: Array) -> Any:
        return _call_handler(step, [shape for shape, _ in step.results], arrays)

    function: Any = whole
    if getattr(context.module_context.axis_context, "num_devices", 1) > 1:
        function = custom_partitioning(whole)
        function.def_partition(
            functools.partial(_partition, step),
            sharding_rule=step.split(context.avals_in).shardy_rule(len(operands)),
        )
    return mlir.lower_fun(function, multiple_results=True)(context, *operands)


def _lower_for_others(context: Any, *operands: Any, step: Step) -> Any:
    if step.portable_pairs is None:
        platforms = " or ".join(context.platforms or context.module_context.platforms)
        raise ValueError(f"flashway: the arrays are on {platforms}; expected the CPU")
    count_fallback("not on the CPU")
    return _lower_unfused(context, *operands, step=step)


mlir.register_lowering(primitive, _lower_for_cpu, platform="cpu")
mlir.register_lowering(primitive, _lower_for_others)
_private.mark_as_needing_devices(primitive)
# A serialised executable is never lowered, and needs the handler too.
_private.when_cpu_starts(_offer_handler)
