"""Naive attention in float64, to test against. It needs memory for a head's whole score matrix.

The functions take the arguments of `flashway.attention`, as arrays or tensors with values, and
return float64 NumPy arrays. With the same `seed`, they drop the same weights.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

from ._api.frontends import eager_frontend_of
from ._core.call import SerialisedCall
from ._core.codes import Step, Wanted
from ._core.masks import Mask
from ._core.native import Array, library
from ._core.numpy_frontend import filled
from ._core.serialise import lists_shape, serialise, serialise_indexer, weights_shape
from ._core.settings import gradient_bits, result_shapes, settings_of

__all__ = ["attention", "gradients", "key_scores", "top_keys", "weights"]

_NAMES = {
    Wanted.D_Q: "q",
    Wanted.D_K: "k",
    Wanted.D_V: "v",
    Wanted.D_BIAS: "bias",
    Wanted.D_SINKS: "sinks",
}


def attention(
    q: Array,
    k: Array,
    v: Array,
    mask: Mask | Array = None,
    *,
    return_lse: bool = False,
    **options: Any,
) -> Array:
    """The output, or with `return_lse` the output and `lse`."""
    call = serialise(eager_frontend_of(q), q, k, v, mask, **options)
    shape, rows = result_shapes(call.code, call.arrays[0], call.arrays[2])
    out, lse = _token_major(call, shape), np.empty(rows)
    library.run(Step.REFERENCE, call.code, call.reals, [*call.arrays, out, lse], 0)
    return (out, lse) if return_lse else out


def gradients(
    d_out: Array,
    q: Array,
    k: Array,
    v: Array,
    mask: Mask | Array = None,
    *,
    d_lse: Array = None,
    **options: Any,
) -> dict[str, Array]:
    """The gradients by "q", "k" and "v", and by "bias" and "sinks" if those are given."""
    if options.get("pages") is not None:
        raise ValueError("flashway: pages have no gradients, as they may repeat")
    call = serialise(eager_frontend_of(q), q, k, v, mask, **options)
    found = {
        _NAMES[bit]: _token_major(call, array.shape) if bit <= Wanted.D_V else np.empty(array.shape)
        for bit, array in zip(gradient_bits(call.code), call.arrays, strict=False)
    }
    wanted = sum(gradient_bits(call.code)) + (0 if d_lse is None else Wanted.D_LSE)
    shapes = result_shapes(call.code, call.arrays[0], call.arrays[2])
    for name, given, shape in zip(("d_out", "d_lse"), (d_out, d_lse), shapes, strict=True):
        if name == "d_out" or given is not None:
            array = call.array(name, given, "....")
            if tuple(array.shape) != shape:
                raise ValueError(
                    f"flashway: {name} has shape {tuple(array.shape)}; expected {shape}"
                )
    library.run(Step.REFERENCE, call.code, call.reals, [*call.arrays, *found.values()], wanted)
    return found


def weights(
    q: Array,
    k: Array,
    mask: Mask | Array = None,
    *,
    sum_over: str | Sequence[str] = (),
    **options: Any,
) -> Array:
    """As `flashway.weights`, which needs `lse` where this does not."""
    call = serialise(eager_frontend_of(q), q, k, k, mask, **{**options, "dropout": 0.0})
    result = np.empty(weights_shape(call, sum_over))
    library.run(Step.REFERENCE, call.code, call.reals, [*call.arrays, result], Wanted.ONLY_WEIGHTS)
    return result


def top_keys(
    q: Array, k: Array, weights: Array, count: int, mask: Mask | Array = None, **options: Any
) -> Array:
    """As `flashway.top_keys`, in int32. The two may differ where scores are within rounding."""
    call = serialise_indexer(eager_frontend_of(q), q, k, weights, mask, **options)
    return filled(Step.REFERENCE_TOP_KEYS, call, np.empty(lists_shape(call, count), np.int32))


def key_scores(
    q: Array, k: Array, weights: Array, mask: Mask | Array = None, **options: Any
) -> Array:
    """As `flashway.key_scores`."""
    call = serialise_indexer(eager_frontend_of(q), q, k, weights, mask, **options)
    return filled(Step.REFERENCE_KEY_SCORES, call, np.empty(weights_shape(call, ())))


def _token_major(call: SerialisedCall, shape: tuple[int, ...]) -> Array:
    """An array whose memory is [batch, seq, heads, dim], as the reference writes it."""
    if not settings_of(call.code, call.reals).heads_first:
        return np.empty(shape)
    return np.empty((shape[0], shape[2], shape[1], shape[3])).swapaxes(1, 2)
