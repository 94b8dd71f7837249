"""The calls of a PagedCache that take arrays."""

import sys
from collections.abc import Sequence
from functools import partial
from typing import Any

from .._core.call import CachedSequences, SerialisedCall
from .._core.codes import Step
from .._core.masks import Mask
from .._core.native import Array, library
from .._core.plans import Plan
from .._core.serialise import flag, serialise
from .._core.settings import has_float_out, result_shapes
from .frontends import ANY_ARRAYS, eager_frontend_of

Batch = tuple[tuple[int, ...], tuple[int, ...]]
"""The ids of some sequences, and their counts of tokens if those are given."""


def integers(name: str, values: Any, least_rank: int) -> tuple[int, ...]:
    if type(values) is int and least_rank == 0:
        return (values,)
    if type(values) is list and set(map(type, values)) == {int}:
        return tuple(values)
    return tuple(
        SerialisedCall(ANY_ARRAYS).integers(name, values, ".", least_rank).ravel().tolist()
    )


def batch_of(sequences: Array, counts: Array) -> Batch:
    ids = integers("sequences", sequences, 0)
    if counts is None:
        return ids, ()
    if not (given := integers("counts", counts, 1)) and ids:  # C++ would take them as left out.
        raise ValueError("flashway: counts is empty; expected one for each sequence, or None")
    return ids, given


def _refuse_gradients(call: SerialisedCall) -> None:
    if (
        any(getattr(x, "requires_grad", False) for x in call.arrays)
        and sys.modules["torch"].is_grad_enabled()
    ):
        raise NotImplementedError("flashway: a PagedCache has no gradients; use torch.no_grad()")


def plan_append(cache: Any, batch: Batch, k: Array, v: Array, layout: str) -> Plan:
    call = SerialisedCall(eager_frontend_of(k))
    call.choice("layout", layout, {"bshd": 0, "bhsd": 1})
    call.tensor("k", k, "....", 4)
    call.tensor("v", v, "....", 4)
    _refuse_gradients(call)
    return Plan(partial(library.cache_append, *batch, *call.code), [cache, *call.arrays])


def serialise_on_cache(
    batch: Batch, lengths: Sequence[int], q: Array, mask: Mask | Array, options: dict[str, Any]
) -> SerialisedCall:
    if options.get("backward_blocks") is not None:
        raise ValueError("flashway: a PagedCache has no backward, and so no backward_blocks")
    cached = CachedSequences(lengths, batch[1])
    call = serialise(eager_frontend_of(q), q, q, q, mask, cached=cached, **options)
    _refuse_gradients(call)
    return call


def plan_attend(cache: Any, v_dim: int, return_lse: bool, batch: Batch, *arguments: Any) -> Plan:
    """From `batch` on, the arguments are those of `serialise_on_cache`."""
    with_lse = flag("return_lse", return_lse)
    call = serialise_on_cache(batch, *arguments)
    code, reals, q = call.code, call.reals, call.arrays[0]
    (*axes, _), rows = result_shapes(code, q, q)
    allocator = eager_frontend_of(q).allocator
    new_out, new_lse = allocator(q, (*axes, v_dim), has_float_out(code)), allocator(q, rows, True)

    def attend(cache: Any, *arrays: Array) -> Any:
        out = new_out(arrays[0])
        results = (out, new_lse(arrays[0])) if with_lse else (out,)
        library.cache_attend(cache, *batch, Step.FORWARD, code, reals, arrays + results)
        return results if with_lse else out

    return Plan(attend, [cache, *call.arrays])
