"""The frontend for JAX."""

import dataclasses
from collections.abc import Callable, Sequence
from numbers import Integral
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.custom_derivatives import SymbolicZero

from .._core import codes
from .._core.call import SerialisedCall
from .._core.native import Array, library
from .._core.pytrees import register_with_jax
from .._core.settings import result_shapes, settings_of
from . import _derivatives, _lowering  # noqa: F401  They give the primitive its rules.
from ._precision import precision_of
from ._primitive import NO_KEYS, Step, primitive

SHARDS = True

register_with_jax()


def settings() -> None:
    """JAX keeps compiled programs, which need no plans."""


def asarray(name: str, value: Any) -> Array:
    if isinstance(value, np.ndarray) and value.dtype.kind in "iu":
        narrowed = value.astype(jax.dtypes.canonicalize_dtype(value.dtype))
        if not np.array_equal(narrowed, value):
            raise ValueError(f"flashway: {name} does not fit JAX's {narrowed.dtype}")
    # A copy, since a NumPy array may change before backward.
    return value if isinstance(value, jax.Array) else jnp.array(value)


def arange(count: int) -> Array:
    return jnp.arange(count)


def float32_precision() -> str:
    return precision_of()


def is_integer(value: Any) -> bool:
    return isinstance(value, Integral)


def autocast(q: Array, k: Array, v: Array) -> tuple[Array, Array, Array]:
    return q, k, v


def seed_words(seed: Any) -> Array:
    if seed is None:
        raise ValueError("flashway: in JAX, dropout needs a seed: an integer or a key")
    if isinstance(seed, Integral):
        return np.array(divmod(int(seed) % 2**64, 2**32), np.uint32)
    if jax.dtypes.issubdtype(seed.dtype, jax.dtypes.prng_key) and seed.ndim == 0:
        words = jax.random.key_data(seed)
        return words if words.size == 2 else jax.random.bits(seed, (2,), np.uint32)
    return seed


def _forward(step: Step, *operands: Array) -> tuple[Array, ...]:
    return tuple(primitive.bind(*operands, step=step))


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class _Needed:
    flags: tuple[bool, ...]


def _check_shapes(call: SerialisedCall, kind: int) -> None:
    """Refuses now what needs no values, by checking a call whose arrays are all zeros."""
    if any(jax.export.is_symbolic_dim(size) for x in call.arrays for size in x.shape):
        return  # The kernels check again when they run.
    zeros = [np.broadcast_to(np.zeros((), x.dtype), x.shape) for x in call.arrays]
    is_indexer = kind in (codes.Step.TOP_KEYS, codes.Step.KEY_SCORES)
    check = codes.Step.CHECK_INDEXER if is_indexer else codes.Step.CHECK
    library.run(check, call.code, call.reals, zeros, 0)


def _varying_alike(operands: Sequence[Array]) -> list[Array]:
    """Within shard_map, an operand that all shards share gets the sum of their gradients."""
    varying = [jax.typeof(x).manual_axis_type.varying for x in operands]
    everywhere = frozenset().union(*varying)
    return [
        jax.lax.pcast(x, tuple(everywhere - own), to="varying") if own != everywhere else x
        for x, own in zip(operands, varying, strict=True)
    ]


def _with_results(step: Step, *operands: Array) -> Step:
    q, _, v = operands[:3]
    shape, rows = result_shapes(step.code, q, v)
    float32 = jnp.dtype(jnp.float32)
    return dataclasses.replace(
        step,
        results=(
            (shape, float32 if settings_of(step.code, step.reals).float_out else q.dtype),
            (rows, float32),
        ),
    )


def _run(
    call: SerialisedCall,
    kind: int,
    result_axes: tuple[str, ...],
    function: Callable[..., Any],
    with_results: Callable[..., Step],
    portable_pairs: Callable[..., Any] | None = None,
) -> Any:
    """`with_results(step, *operands)` gives the step the shapes that one shard's results have."""
    _check_shapes(call, kind)
    operands = call.arrays
    step = Step(
        kind,
        tuple(map(int, call.code)),
        tuple(call.reals),
        len(operands),
        (*call.axes, *result_axes),
        call.heads_stay_whole,
        portable_pairs=portable_pairs,
    )

    def on_shard(*shards: Array) -> Any:
        return function(with_results(step, *shards), *_varying_alike(shards))

    # Shardings that are part of the types are known now. Others are met in _lowering.py.
    shardings = [jax.typeof(x).sharding for x in operands]
    mesh = next((sharding.mesh for sharding in shardings if any(sharding.spec)), None)
    if mesh is None:
        return on_shard(*operands)
    split = with_results(step, *operands).split(operands)
    specs = split.follow([sharding.spec for sharding in shardings], mesh)
    in_specs, out_specs = tuple(specs[: len(operands)]), tuple(specs[len(operands) :])
    return jax.shard_map(
        lambda *shards: tuple(map(split.summed, on_shard(*shards), out_specs)),
        mesh=mesh,
        in_specs=in_specs,
        out_specs=out_specs,
        axis_names=set(mesh.explicit_axes),
    )(*map(jax.reshard, operands, (jax.NamedSharding(mesh, spec) for spec in in_specs)))


def attend_with_finite_lse(
    call: SerialisedCall, portable_pairs: Callable[..., Any] | None = None
) -> tuple[Array, Array]:
    """The `lse` of an empty row is NO_KEYS."""
    axes = (call.axes[0], "bh.")
    out, lse = _run(call, codes.Step.FORWARD, axes, _forward, _with_results, portable_pairs)
    return out, lse


def forward_for(call: SerialisedCall, return_lse: bool) -> Callable[..., Any]:
    def forward(*_: Array) -> tuple[Array, Array]:
        out, lse = attend_with_finite_lse(call)
        return out, jnp.where(lse == NO_KEYS, -jnp.inf, lse) if return_lse else None

    return forward


def _refuse_gradient(step: Step, saved: _Needed, incoming: Any) -> tuple[None, ...]:
    if not isinstance(incoming[0], SymbolicZero):
        subject = "the weights have" if step.step == codes.Step.WEIGHTS else "key_scores has"
        raise NotImplementedError(f"flashway: {subject} no gradient; use stop_gradient")
    return (None,) * len(saved.flags)


_without_gradient = jax.custom_vjp(_forward, nondiff_argnums=(0,))
_without_gradient.defvjp(
    lambda step, *primals: (
        _forward(step, *(x.value for x in primals)),
        _Needed((False,) * len(primals)),
    ),
    _refuse_gradient,
    symbolic_zeros=True,
)


def result_of(kind: int, call: SerialisedCall, shape: tuple[int, ...]) -> Array:
    is_lists, is_weights = kind == codes.Step.TOP_KEYS, kind == codes.Step.WEIGHTS

    def with_results(step: Step, *operands: Array) -> Step:
        batch, heads = operands[-1].shape[:2] if is_weights else (operands[0].shape[0], 1)
        own = [
            1 if whole == 1 else part for whole, part in zip(shape, (batch, heads), strict=False)
        ]
        dtype = jnp.dtype("int32" if is_lists else "float32")
        return dataclasses.replace(step, results=(((*own, *shape[2:]), dtype),))

    function = _forward if is_lists else _without_gradient
    return _run(call, kind, ("bh.." if is_weights else "b...",), function, with_results)[0]
