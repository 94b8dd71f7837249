"""The JAX primitive that runs one step of a program through XLA's FFI."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any, NoReturn

import jax
import jax.numpy as jnp
import numpy as np
from jax._src.dispatch import prim_requires_devices_during_lowering
from jax.experimental.custom_partitioning import custom_partitioning
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir
from jax.sharding import NamedSharding, PartitionSpec

from .._core import native
from .._core.native import Array
from ._sharding import Shape, Split

_TARGET = "flashway_attention"


@dataclasses.dataclass(frozen=True)
class Step:
    """All that is static in a call. `axes` has the letters of the operands, then of the results."""

    step: int
    code: tuple[int, ...]
    reals: tuple[float, ...]
    axes: tuple[str, ...]
    heads_stay_whole: bool
    results: tuple[tuple[Shape, Any], ...]
    wanted: int = 0
    mapped: int = 0

    def split(self, operands: Sequence[Any]) -> Split:
        shapes = [x.shape for x in operands] + [shape for shape, _ in self.results]
        return Split(self.axes, shapes, self.heads_stay_whole)


primitive = Primitive(_TARGET)
primitive.multiple_results = True
# Its lowering uses custom_partitioning, which does. JAX has no public way to say so.
prim_requires_devices_during_lowering.add(primitive)


@primitive.def_abstract_eval
def _result_types(*operands: Any, step: Step) -> list[Any]:
    """Under shard_map they vary as q does. A mapped axis keeps a sharding that is in its type."""
    q = operands[0]
    specs = [(*x.sharding.spec, *[None] * step.mapped)[: step.mapped] for x in operands]
    mapped = [next(filter(None, entries), None) for entries in zip(*specs, strict=True)]
    mesh = next((x.sharding.mesh for x in operands if any(x.sharding.spec)), q.sharding.mesh)
    sharding = NamedSharding(mesh, PartitionSpec(*mapped))
    return [
        q.update(shape=shape, dtype=dtype, sharding=sharding, weak_type=False)
        for shape, dtype in step.results
    ]


@functools.partial(jax.jit, static_argnames="step")
def _compiled(*operands: Array, step: Step) -> Any:
    return primitive.bind(*operands, step=step)


@primitive.def_impl
def _run_now(*operands: Array, step: Step) -> Any:
    with jax.disable_jit(False):
        return _compiled(*operands, step=step)


def _map(operands: Sequence[Array], dims: Sequence[int | None], step: Step) -> Any:
    """The handler loops over the leading axes. Size 1 stands for an operand that is shared."""
    pairs = list(zip(operands, dims, strict=True))
    size = next(x.shape[dim] for x, dim in pairs if dim is not None)
    step = dataclasses.replace(
        step,
        axes=tuple(str(step.mapped) + axes for axes in step.axes),
        results=tuple(((size, *shape), dtype) for shape, dtype in step.results),
        mapped=step.mapped + 1,
    )
    results = primitive.bind(
        *(x[None] if dim is None else jnp.moveaxis(x, dim, 0) for x, dim in pairs), step=step
    )
    return results, [0] * len(results)


def _refuse_second_derivative(*_: Any, **__: Any) -> NoReturn:
    raise NotImplementedError("flashway: attention has no second derivative")


batching.primitive_batchers[primitive] = _map
ad.primitive_jvps[primitive] = _refuse_second_derivative


@functools.cache
def _register_handler() -> None:
    # A handler that is refused while the back end starts would keep it from ever starting.
    jax.devices("cpu")
    try:
        jax.ffi.register_ffi_target(
            _TARGET, jax.ffi.pycapsule(native.library.flashway_python_xla_handler)
        )
    except RuntimeError as error:
        raise RuntimeError(
            f"flashway: this build cannot serve the jaxlib of JAX {jax.__version__}; "
            f"install the newest of both. XLA says: {error}"
        ) from None


def _call_handler(step: Step, shapes: Sequence[Shape], operands: Sequence[Array]) -> Any:
    types = [
        jax.ShapeDtypeStruct(shape, dtype)
        for shape, (_, dtype) in zip(shapes, step.results, strict=True)
    ]
    return jax.ffi.ffi_call(_TARGET, types)(
        *operands,
        step=np.int64(step.step),
        wanted=np.int64(step.wanted),
        mapped=np.int64(step.mapped),
        code=np.array(step.code, np.int64),
        reals=np.array(step.reals, np.float64),
    )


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


def _lower(context: Any, *operands: Any, step: Step) -> Any:
    _register_handler()

    def whole(*arrays: Array) -> Any:
        return list(_call_handler(step, [shape for shape, _ in step.results], arrays))

    function: Any = whole
    if getattr(context.module_context.axis_context, "num_devices", 1) > 1:
        function = custom_partitioning(whole)
        function.def_partition(
            functools.partial(_partition, step),
            sharding_rule=step.split(context.avals_in).shardy_rule(len(operands)),
        )
    return mlir.lower_fun(function, multiple_results=True)(context, *operands)


def _refuse_device(context: Any, *_: Any, step: Step) -> NoReturn:
    platforms = " or ".join(context.platforms or context.module_context.platforms)
    raise ValueError(f"flashway: the arrays are on {platforms}; expected the CPU")


mlir.register_lowering(primitive, _lower, platform="cpu")
mlir.register_lowering(primitive, _refuse_device)
