"""Naive attention in float64, to test against. It needs memory for a head's whole score matrix.

The functions take the arguments of `flashway.attention`, as arrays or tensors with values, and
return float64 NumPy arrays. With the same `seed`, they drop the same weights.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

from . import _native
from ._frontends import eager_frontend_of
from ._masks import Mask
from ._native import Array
from ._program import HEADS_FIRST, Program, encode, gradient_bits, result_shapes, weights_shape

__all__ = ["attention", "gradients", "weights"]

_NAMES = {
    _native.Q: "q",
    _native.K: "k",
    _native.V: "v",
    _native.BIAS: "bias",
    _native.SINKS: "sinks",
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
    program = encode(eager_frontend_of(q), q, k, v, mask, **options)
    shape, rows = result_shapes(program.code, program.arrays[0], program.arrays[2])
    out, lse = _token_major(program, shape), np.empty(rows)
    _native.run(
        _native.REFERENCE, _native.packed(program.code, program.reals, [*program.arrays, out, lse])
    )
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
    program = encode(eager_frontend_of(q), q, k, v, mask, **options)
    found = {
        _NAMES[bit]: _token_major(program, array.shape)
        if bit <= _native.V
        else np.empty(array.shape)
        for bit, array in zip(gradient_bits(program.code), program.arrays, strict=False)
    }
    wanted = sum(gradient_bits(program.code)) + (0 if d_lse is None else _native.LSE)
    shapes = result_shapes(program.code, program.arrays[0], program.arrays[2])
    for name, given, shape in zip(("d_out", "d_lse"), (d_out, d_lse), shapes, strict=True):
        if name == "d_out" or given is not None:
            array = program.array(name, given, "....")
            if tuple(array.shape) != shape:
                raise ValueError(
                    f"flashway: {name} has shape {tuple(array.shape)}; expected {shape}"
                )
    request = _native.packed(program.code, program.reals, [*program.arrays, *found.values()])
    _native.run(_native.REFERENCE, request, wanted)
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
    program = encode(eager_frontend_of(q), q, k, k, mask, **{**options, "dropout": 0.0})
    result = np.empty(weights_shape(program, sum_over))
    request = _native.packed(program.code, program.reals, [*program.arrays, result])
    _native.run(_native.REFERENCE, request, _native.ONLY_WEIGHTS)
    return result


def _token_major(program: Program, shape: tuple[int, ...]) -> Array:
    """An array whose memory is [batch, seq, heads, dim], as the reference writes it."""
    if not program.code[HEADS_FIRST]:
        return np.empty(shape)
    return np.empty((shape[0], shape[2], shape[1], shape[3])).swapaxes(1, 2)
