"""Asks a mask once, and keeps its answers."""

import ctypes
from dataclasses import dataclass
from typing import Literal

import numpy as np

from .._core import native
from .._core.arguments import Lengths, Positions
from .._core.masks import Mask
from .._core.native import Array
from .._core.serialise import SerialisedCall, serialise
from .frontends import AnyArrays

_Report = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_void_p, ctypes.c_int64)


@dataclass(frozen=True, eq=False)
class _Stored(Mask):
    """native/stored_mask.h has the format."""

    tiles: Array
    squares: Array
    queries: int
    keys: int
    _static = ("queries", "keys")

    def _write(self, call: SerialisedCall) -> None:
        call.code += (13, self.queries, self.keys)
        call.integers("a stored mask", self.tiles, "bh..", 4)
        call.integers("a stored mask", self.squares, "..", 2)


def stored(
    mask: Mask | Array,
    shape: tuple[int, int, int, int],
    *,
    lengths: Lengths | None = None,
    positions: Positions | Literal["top_left", "bottom_right"] | None = None,
) -> Mask:
    """What `mask` shows to a call of [batch, heads, queries, keys], in a form for every layer.

    The result goes by the tokens' indices, and serves every framework. With a batch or heads of 1,
    it is asked as for such a call, and the result serves any. Its arrays must have values.
    """
    batch, heads, queries, keys = shape
    zero = np.float32(0)
    q = np.broadcast_to(zero, (batch, queries, heads, 1))
    k = np.broadcast_to(zero, (batch, keys, 1, 1))
    call = serialise(AnyArrays(), q, k, k, mask, lengths=lengths, positions=positions)
    arrays = [np.empty((batch, heads, -(-queries // 64), -(-keys // 64)), np.int32)]

    def report(tiles: int, squares: int, count: int) -> None:
        arrays.append(np.empty((count, 128), np.int32))
        for array, address in zip(arrays, (tiles, squares), strict=True):
            ctypes.memmove(array.ctypes.data, address, array.nbytes)

    request = native.packed(call.code, call.reals, call.arrays)
    native.raise_for(native.library.flashway_python_store(request, _Report(report)))
    return _Stored(arrays[0], arrays[1], queries, keys)
