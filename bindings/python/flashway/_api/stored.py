"""Asks a mask once, and keeps its answers."""

import ctypes
from dataclasses import dataclass
from typing import Literal

import numpy as np

from .._core import native
from .._core.arguments import Lengths, Positions
from .._core.call import SerialisedCall
from .._core.codes import MaskCode
from .._core.masks import Mask
from .._core.native import Array
from .._core.serialise import serialise
from .frontends import AnyArrays

_Report = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_int64, ctypes.c_void_p, ctypes.c_int64)


@dataclass(frozen=True, eq=False)
class _Stored(Mask):
    """native/square_masks.h has the format."""

    runs: Array
    squares: Array
    queries: int
    keys: int
    _static = ("queries", "keys")

    def _write(self, call: SerialisedCall) -> None:
        call.code += (MaskCode.SQUARE_RUNS, self.queries, self.keys)
        call.integers("a stored mask", self.runs, "bh..", 4)
        call.integers("a stored mask", self.squares, "..", 2)


def stored(
    mask: Mask | Array,
    shape: tuple[int, int, int, int],
    *,
    lengths: Lengths | None = None,
    positions: Positions | Literal["top_left", "bottom_right"] | None = None,
) -> Mask:
    """What `mask` shows to a call of [batch, heads, queries, keys], in a form for every layer.

    The result goes by the tokens' indices, and serves every framework. If the shape has a batch
    of 1, the mask is evaluated for row 0, and the result broadcasts to any batch. The same holds
    for the heads. The mask's arrays must have values.
    """
    batch, heads, queries, keys = shape
    zero = np.float32(0)
    q = np.broadcast_to(zero, (batch, queries, heads, 1))
    k = np.broadcast_to(zero, (batch, keys, 1, 1))
    call = serialise(AnyArrays(), q, k, k, mask, lengths=lengths, positions=positions)
    arrays: list[Array] = []

    def report(runs: int, width: int, squares: int, count: int) -> None:
        arrays.append(np.empty((batch, heads, -(-queries // 64), width), np.int32))
        arrays.append(np.empty((count, 128), np.int32))
        for array, address in zip(arrays, (runs, squares), strict=True):
            ctypes.memmove(array.ctypes.data, address, array.nbytes)

    request = native.packed(call.code, call.reals, call.arrays)
    native.raise_for(native.library.flashway_python_store(request, _Report(report)))
    return _Stored(arrays[0], arrays[1], queries, keys)
