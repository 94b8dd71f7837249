"""Asks a mask once, and keeps its answers."""

from dataclasses import dataclass
from typing import Literal

import numpy as np

from .._core.arguments import Lengths, Positions
from .._core.call import SerialisedCall
from .._core.codes import MaskCode
from .._core.masks import Mask
from .._core.native import Array, library
from .._core.serialise import serialise
from .frontends import ANY_ARRAYS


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
    call = serialise(ANY_ARRAYS, q, k, k, mask, lengths=lengths, positions=positions)
    width, *saved = library.store(call.code, call.arrays)
    runs, squares = (np.frombuffer(x, np.int32).copy() for x in saved)
    bands = -(-queries // 64)
    return _Stored(
        runs.reshape(batch, heads, bands, width), squares.reshape(-1, 128), queries, keys
    )
