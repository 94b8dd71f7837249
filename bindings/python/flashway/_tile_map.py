"""A picture of a mask, tile by tile."""

import ctypes
from dataclasses import dataclass

from . import _native
from ._arguments import BlockSizes, Positions
from ._frontends import AnyArrays
from ._masks import Mask, as_mask
from ._native import Array
from ._program import Program

_Report = ctypes.CFUNCTYPE(None, ctypes.c_double, ctypes.c_char_p)


@dataclass(frozen=True)
class TileMap:
    """Print it to see the mask, with queries going down."""

    tiles: list[str]
    """A string for each row of tiles: `#` is full, `+` is partial and `.` is hidden."""
    skipped: float
    """The share of all pairs that lie in hidden tiles."""

    def __str__(self) -> str:
        return "\n".join([*self.tiles, f"{self.skipped:.0%} skipped"])


def tile_map(
    mask: Mask | Array,
    queries: int,
    keys: int,
    *,
    tile: BlockSizes = BlockSizes(64, 64),  # noqa: B008  It is immutable.
    query_offset: int = 0,
    batch: int = 1,
    heads: int = 1,
    row: int = 0,
    head: int = 0,
) -> TileMap:
    """What a call with these sizes would skip, in one batch `row` and `head`.

    `query_offset` is the first query's position: `keys - queries` for bottom right.
    """
    program = Program(AnyArrays())
    program.batch, program.heads, program.queries, program.keys = batch, heads, queries, keys
    program.positions = Positions.offset(query_offset)
    as_mask(mask)._write(program)
    for size in (queries, keys, *tile, query_offset, batch, heads, row, head):
        program.number("an argument of tile_map", size)
    found = []

    def report(skipped: float, picture: bytes) -> None:
        found.append(TileMap(picture.decode().splitlines()[:-1], skipped))

    request = _native.packed(program.code, program.reals, program.arrays)
    _native.raise_for(_native.library.flashway_python_tile_map(request, _Report(report)))
    return found[0]
