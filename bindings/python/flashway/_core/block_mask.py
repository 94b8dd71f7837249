"""Reads a `BlockMask` of FlexAttention into the grid of squares that native/square_masks.h takes.

As in FlexAttention's kernels, a pair is visible if its block is full, or if its block is partial
and `mask_mod` is true. `mask_mod` is evaluated only on squares that are neither hidden nor full.
"""

import sys
from typing import Any

from .native import Array

SQUARE = 64
_SQUARES_AT_A_TIME = 512


def is_block_mask(value: object) -> bool:
    flex = sys.modules.get("torch.nn.attention.flex_attention")
    return flex is not None and isinstance(value, flex.BlockMask)


def square_grid(mask: Any, batch: int, heads: int) -> tuple[Array, Array]:
    """The grid of states, and the bits of its partial squares, for a call of this size."""
    import torch

    keys = mask.seq_lengths[1]
    listed = _block_map(mask.kv_num_blocks, mask.kv_indices, keys, mask.BLOCK_SIZE[1])
    full = torch.zeros_like(listed)
    if mask.full_kv_num_blocks is not None:
        full = _block_map(mask.full_kv_num_blocks, mask.full_kv_indices, keys, mask.BLOCK_SIZE[1])
    if listed.shape[0] not in (1, batch) or listed.shape[1] not in (1, heads):
        raise ValueError(
            f"flashway: the BlockMask has shape {tuple(mask.shape)}; "
            f"expected it to broadcast to a batch of {batch} and {heads} heads"
        )
    planes = torch.broadcast_shapes(listed.shape[:2], _planes_read(mask.mask_mod, batch, heads))
    listed, full = (x.expand(*planes, -1, -1) for x in (listed, full))

    all_full = _count_in_squares(mask, ~full) == 0
    partial = (_count_in_squares(mask, listed | full) > 0) & ~all_full
    if torch.compiler.is_compiling():  # A traced graph needs a number of squares that it knows.
        partial = torch.ones_like(partial)
        places = torch.cartesian_prod(*map(torch.arange, partial.shape))
        squares = _bits(mask, listed, full, places)
    else:
        parts = partial.nonzero().split(_SQUARES_AT_A_TIME)
        squares = torch.cat([_bits(mask, listed, full, places) for places in parts])
    numbers = partial.flatten().cumsum(0).reshape(partial.shape) + 1
    return torch.where(partial, numbers, all_full.long()).int(), squares


def _block_map(counts: Array, lists: Array, keys: int, block: int) -> Array:
    """Bools of [batch, heads, query blocks, key blocks]."""
    import torch

    blocks = -(-keys // block)
    is_used = torch.arange(lists.shape[-1]) < counts[..., None]
    found = torch.zeros((*lists.shape[:-1], blocks + 1), dtype=torch.bool)
    found = found.scatter(-1, torch.where(is_used, lists, blocks).long().clamp(max=blocks), True)
    return found[..., :blocks][(None,) * (4 - lists.ndim)]


def _indexing_under_vmap() -> Any:
    """FlexAttention runs `mask_mod` in this private mode. PyTorch 2.10 needs it for `ids[b, q]`."""
    from torch._dynamo._trace_wrapped_higher_order_op import TransformGetItemToIndex

    return TransformGetItemToIndex()


def _planes_read(mask_mod: Any, batch: int, heads: int) -> tuple[int, int]:
    """The batch and the heads, or 1 for either that `mask_mod` does not read."""
    import torch

    if torch.compiler.is_compiling():
        return batch, heads
    first = torch.zeros((), dtype=torch.int64)
    over_heads = torch.vmap(lambda b, h: mask_mod(b, h, first, first), (None, 0))
    with _indexing_under_vmap():
        found = torch.vmap(over_heads, (0, None))(torch.arange(batch), torch.arange(heads))
    # vmap broadcasts a result along an axis that it does not depend on.
    return (1 if found.stride(0) == 0 else batch), (1 if found.stride(1) == 0 else heads)


def _count_in_squares(mask: Any, blocks: Array) -> Array:
    """For each square, how many of the blocks that it overlaps are true."""
    import torch

    for axis, tokens, size in zip((2, 3), mask.seq_lengths, mask.BLOCK_SIZE, strict=True):
        begin = torch.arange(0, tokens, SQUARE)
        last = (begin + SQUARE).clamp(max=tokens) - 1
        sums = blocks.cumsum(axis)
        before = (sums - blocks.long()).index_select(axis, begin // size)
        blocks = sums.index_select(axis, last // size) - before
    return blocks


def _bits(mask: Any, listed: Array, full: Array, places: Array) -> Array:
    """Two 32-bit words for each key of these squares, with a bit for each query."""
    import torch

    if places.shape[0] == 0:
        return torch.empty((0, 2 * SQUARE), dtype=torch.int32)
    b, h, row, column = places.unbind(1)
    steps = torch.arange(SQUARE)
    query, key = (
        (square[:, None] * SQUARE + steps).clamp(max=tokens - 1)
        for square, tokens in zip((row, column), mask.seq_lengths, strict=True)
    )
    over_queries = torch.vmap(mask.mask_mod, (None, None, 0, None))
    with _indexing_under_vmap():
        chosen = torch.vmap(torch.vmap(over_queries, (None, None, None, 0)))(b, h, query, key)
    block = (
        b[:, None, None],
        h[:, None, None],
        (query // mask.BLOCK_SIZE[0])[:, None, :],
        (key // mask.BLOCK_SIZE[1])[:, :, None],
    )
    visible = full[block] | (listed[block] & chosen.bool())
    halves = visible.reshape(-1, 2 * SQUARE, SQUARE // 2).int()
    return (halves << steps[: SQUARE // 2].int()).sum(-1, dtype=torch.int32)
