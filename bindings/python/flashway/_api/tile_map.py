"""A picture of a mask, tile by tile."""

from dataclasses import dataclass

from .._core.arguments import BlockSizes, Positions
from .._core.call import SerialisedCall
from .._core.masks import Mask, as_mask
from .._core.native import Array, library
from .frontends import ANY_ARRAYS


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
    call = SerialisedCall(ANY_ARRAYS)
    call.batch, call.heads, call.queries, call.keys = batch, heads, queries, keys
    call.positions = Positions.offset(query_offset)
    as_mask(mask)._write(call)
    for size in (queries, keys, *tile, query_offset, batch, heads, row, head):
        call.number("an argument of tile_map", size)
    skipped, picture = library.tile_map(call.code, call.arrays)
    return TileMap(picture.splitlines()[:-1], skipped)
