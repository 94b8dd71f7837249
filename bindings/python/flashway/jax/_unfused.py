"""The primitive's steps in JAX's own operations, a chunk of queries at a time."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from .._core import codes, unfused
from .._core.native import Array
from .._core.settings import gradient_bits, settings_of
from ._primitive import NO_KEYS, TANGENT, Step, primitive


def with_replaced(
    function: Callable[..., Any], arguments: Sequence[Any], places: Sequence[int]
) -> Callable[..., Any]:
    """The function of just the arguments at these places."""

    def partial(*replacements: Any) -> Any:
        given = dict(zip(places, replacements, strict=True))
        return function(*(given.get(place, x) for place, x in enumerate(arguments)))

    return partial


@functools.partial(jax.jit, static_argnums=0)
def run_unfused(step: Step, *operands: Array) -> list[Array]:
    """The step's results, which JAX can differentiate. The saved out and lse are not read."""
    if step.mapped:
        return _run_mapped(step, operands)
    arrays, rest = operands[: step.arrays], operands[step.arrays :]
    if step.step == codes.Step.PAIRS:
        assert step.portable_pairs is not None
        return list(step.portable_pairs(step.results[0][0], arrays, rest[0]))
    places = step.wanted_places()
    attend = with_replaced(functools.partial(_attend, step), arrays, places)
    primals = [arrays[place] for place in places]
    if step.step == codes.Step.FORWARD:
        results = attend()
    elif step.step == TANGENT:
        results = jax.jvp(attend, primals, list(rest[2:]))[1]
    else:
        (_, lse), pull = jax.vjp(attend, *primals)
        d_lse = rest[3] if step.wanted & codes.Wanted.D_LSE else jnp.zeros_like(lse)
        results = pull((rest[2].astype(jnp.float32), d_lse))
    return [x.astype(dtype) for x, (_, dtype) in zip(results, step.results, strict=True)]


def _run_mapped(step: Step, operands: Sequence[Array]) -> list[Array]:
    inner = dataclasses.replace(
        step,
        axes=tuple(axes[1:] for axes in step.axes),
        results=tuple((shape[1:], dtype) for shape, dtype in step.results),
        mapped=step.mapped - 1,
    )
    axes = tuple(None if x.shape[0] == 1 else 0 for x in operands)
    mapped = jax.vmap(functools.partial(run_unfused, inner), axes, axis_size=step.results[0][0][0])
    return list(mapped(*(x[0] if x.shape[0] == 1 else x for x in operands)))


def _attend(step: Step, *arrays: Array) -> tuple[Array, Array]:
    """The output and `lse` in float32."""
    settings = settings_of(step.code, step.reals)
    tensors = [x.astype(jnp.float32) for x in arrays[: len(gradient_bits(step.code))]]
    shape = batch, heads, queries, keys = unfused.pairs_shape(settings, *arrays[:2])
    is_symbolic = any(map(jax.export.is_symbolic_dim, shape))
    size = queries if is_symbolic else min(queries, unfused.chunk_size(shape))
    pairs_step = dataclasses.replace(
        step,
        step=codes.Step.PAIRS,
        axes=(*step.axes[: step.arrays], "", "bh..", "bh.."),
        results=tuple(((batch, heads, size, keys), jnp.dtype(x)) for x in ("float32", "int32")),
        wanted=0,
    )

    def attend_chunk(first: Array) -> tuple[Array, Array]:
        def cut(x: Array, axis: int) -> Array:
            # PAIRS hides the rows that a last chunk has beyond the queries.
            rows = first + jnp.arange(size)
            return x if size == queries else jnp.take(x, rows, axis, mode="clip")

        pairs = primitive.bind(*map(jax.lax.stop_gradient, arrays), first, step=pairs_step)
        chunk = unfused.chunk_of(settings, tensors, cut)
        out, lse = unfused.attend_chunk(jnp, jax.lax.stop_gradient, settings, chunk, *pairs)
        return out, jnp.where(lse == -jnp.inf, NO_KEYS, lse)

    if size == queries:
        return attend_chunk(jnp.int32(0))

    def joined(chunks: Array, axis: int) -> Array:
        whole = jax.lax.collapse(jnp.moveaxis(chunks, 0, axis), axis, axis + 2)
        return jax.lax.slice_in_dim(whole, 0, queries, axis=axis)

    # The checkpoint keeps reverse mode from saving every chunk's weights.
    firsts = jnp.arange(0, queries, size, dtype=jnp.int32)
    out, lse = jax.lax.map(jax.checkpoint(attend_chunk), firsts)
    return joined(out, 2 if settings.heads_first else 1), joined(lse, 2)
