"""Finds the documents that are packed into a row, as an id for each token."""

from typing import Any

import torch
from torch import Tensor
from torch.func import debug_unwrap  # Ids have no gradients, so unwrapping them loses nothing.
from torch.nn.functional import pad
from transformers.utils.import_utils import is_tracing

from ._lazy import Lazy
from ._modes import values_are_hidden
from ._private import assert_when_run, stands_for_no_values

KEYWORD = "flashway_documents"
"""Carries the ids from a model's `forward` to its attention."""
_HIDES = -1e4  # The mildest number that models add to a logit to hide its pair.


def marked_in(given: dict[str, Any], batch: int, tokens: int) -> Tensor | None:
    """Ids of [batch, tokens] from a model's arguments, or None if no row is known to be packed.

    They rise from 0 along each row. Offsets come before `seq_idx`, and that before positions.
    """
    if given.get(KEYWORD) is not None:
        ids = given[KEYWORD]
    elif (offsets := given.get("cu_seq_lens_q")) is not None:
        ids = from_offsets(offsets, batch, tokens, must_fit=True)
    elif given.get("seq_idx") is not None:
        ids = torch.as_tensor(given["seq_idx"])
        if not _fits(ids, batch, tokens):
            raise ValueError(f"flashway: seq_idx is {list(ids.shape)}; expected {[batch, tokens]}")
    else:
        positions = given.get("position_ids")
        if isinstance(positions, Tensor) and positions.ndim == 3 and positions.shape[0] == 4:
            positions = positions[0]  # Qwen's other three are for images.
        ids = from_position_ids(positions, given.get("attention_mask"))
    if ids is None or not _fits(ids, batch, tokens) or stands_for_no_values(ids):
        return None
    ids = pad((ids[:, 1:] != ids[:, :-1]).long(), (1, 0)).cumsum(1).expand(batch, -1)
    return ids if is_traced(ids) or debug_unwrap(ids).any() else None


def from_position_ids(positions: Any, mask: Any = None) -> Tensor | None:
    """Ids that broadcast to [batch, tokens], or None if no row is packed.

    A packed row's positions rise, but for going back to 0 or to its first one where a document
    starts. Those of padding say nothing, and a mask of pairs has to agree with them.
    """
    if not isinstance(positions, Tensor) or positions.ndim != 2 or positions.shape[1] < 2:
        return None
    # For a short prompt, the operators below take longer than its attention.
    if not values_are_hidden(positions) and all(
        row.count(row[0]) == 1 and 0 not in row[1:] for row in positions.tolist()
    ):
        return None
    tokens, visible = positions.shape[1], None
    if mask is None:
        is_real = torch.ones_like(positions, dtype=torch.bool)
    elif not isinstance(mask, Tensor) or isinstance(mask, Lazy):
        return None
    elif mask.ndim == 2 and mask.shape[1] >= tokens:
        is_real = mask[:, -tokens:] != 0
    elif mask.ndim == 4 and mask.shape[2] == mask.shape[3] == tokens:
        visible = (mask > _HIDES if mask.is_floating_point() else mask != 0).any(1)
        is_real = visible.diagonal(dim1=1, dim2=2)
    else:
        return None
    count = is_real.long().cumsum(1)
    first = (positions * (is_real & (count == 1))).sum(1, keepdim=True)
    rises = positions[:, 1:] > positions[:, :-1]
    follows, may_start = is_real[:, 1:] & is_real[:, :-1], is_real & (count > 1)
    starts = (may_start & ((positions == first) | (positions == 0)))[:, 1:] & ~(follows & rises)
    is_packed = (starts | rises | ~follows).all(1, keepdim=True)
    ids = pad(starts.long(), (1, 0)).cumsum(1)
    if visible is not None:
        crosses = visible & is_real[:, :, None] & (ids[:, :, None] != ids[:, None, :])
        is_packed = is_packed & ~crosses.flatten(1).any(1, keepdim=True)
    ids = ids * is_packed
    return ids if values_are_hidden(ids) or ids.any() else None


def from_offsets(
    cu_seq_lens: Any, batch: int, tokens: int, must_fit: bool = False
) -> Tensor | None:
    """Ids of [batch, tokens] for offsets that count through all rows, or None if they do not."""
    offsets = torch.as_tensor(cu_seq_lens)
    indices = torch.arange(batch * tokens, device=offsets.device)
    if values_are_hidden(offsets):
        # ONNX has no binary search. Offsets that do not fit give one document, and hide nothing.
        ids = (indices[:, None] >= offsets[1:]).sum(1) * (offsets[-1] == batch * tokens)
        return ids.view(batch, tokens)
    if offsets.ndim != 1 or len(offsets) < 2 or offsets[0] != 0 or (offsets.diff() < 0).any():
        raise ValueError(f"flashway: cu_seq_lens is {offsets}; expected offsets that rise from 0")
    if offsets[-1] == batch * tokens:
        return torch.searchsorted(offsets[1:].long(), indices, right=True).view(batch, tokens)
    if must_fit:
        raise ValueError(
            f"flashway: cu_seq_lens_q ends at {int(offsets[-1])}; expected the "
            f"{batch * tokens} tokens that the model was given"
        )
    return None


def positions_within(documents: Tensor) -> Tensor:
    """Each token's distance from the start of its document. The ids must not fall along a row."""
    documents = documents.contiguous()
    indices = torch.arange(documents.shape[1], device=documents.device)
    return indices - torch.searchsorted(documents, documents)


def restart_chunks(mask: Tensor, documents: Tensor, size: int) -> Tensor:
    """A dense, square mask of causal chunks, with the chunks counted from each document's start."""
    earlier = (documents[:, :, None] == documents[:, None, :]).tril()
    chunks = (earlier.sum(2) - 1) // size
    was_visible = mask if mask.dtype == torch.bool else mask == 0
    is_real = was_visible.diagonal(dim1=2, dim2=3)[:, :, None]
    visible = (earlier & (chunks[:, :, None] == chunks[:, None, :]))[:, None] & is_real
    is_packed = documents.any()  # Traced code has ids even for rows that are not packed.
    if mask.dtype == torch.bool:
        # ONNX Runtime may have no `where` for bools.
        return (visible & is_packed) | (mask & ~is_packed)
    additive = torch.where(visible, mask.new_zeros(()), torch.finfo(mask.dtype).min)
    return torch.where(is_packed, additive, mask)


def is_traced(documents: Tensor) -> bool:
    """Whether the ids stand for those of later calls, which may or may not be packed."""
    return bool(is_tracing(documents) or documents.is_meta)


def readable(documents: Tensor) -> Tensor | None:
    """The ids as a plain tensor, unless they are traced or differ along an axis of `vmap`."""
    if is_traced(documents):
        return None
    plain = debug_unwrap(documents)
    return plain if plain.ndim == documents.ndim else None


def refuse_if_packed(documents: Tensor, why: str) -> None:
    """Traced code checks each time that it runs."""
    message = f"flashway: this batch has packed documents, but {why}"
    is_whole = (documents == documents[:, :1]).all()
    if is_traced(documents):
        assert_when_run(is_whole, message)
    elif not debug_unwrap(is_whole).all():
        raise ValueError(message)


def _fits(ids: Tensor, batch: int, tokens: int) -> bool:
    return ids.ndim == 2 and ids.shape[0] in (1, batch) and ids.shape[1] == tokens
