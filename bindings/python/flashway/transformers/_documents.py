"""Finds the documents that are packed into a row, as an id for each token."""

from typing import Any

import torch
from torch import Tensor

from ._modes import values_are_hidden


def from_position_ids(position_ids: Any, attention_mask: Any = None) -> Tensor | None:
    """Ids that broadcast to [batch, tokens], or None if no row is packed.

    A packed row's positions rise, but for going back to its first one where a document starts.
    As on transformers' flash path, a batch with padding, or with a mask of pairs, is not packed.
    """
    if not _is_matrix(position_ids) or position_ids.shape[1] < 2:
        return None
    if attention_mask is not None and not _is_matrix(attention_mask):
        return None
    # Each layer asks, and for a short prompt the operators below take longer than its attention.
    if not values_are_hidden(position_ids) and all(
        row.count(row[0]) == 1 for row in position_ids.tolist()
    ):
        return None
    starts = position_ids == position_ids[:, :1]
    rises = position_ids[:, 1:] > position_ids[:, :-1]
    is_packed = (starts[:, 1:] | rises).all(1, keepdim=True)
    if attention_mask is not None:
        is_packed = is_packed & (attention_mask != 0).all()
    ids = (starts.long().cumsum(1) - 1) * is_packed
    return ids if values_are_hidden(ids) or ids.any() else None


def from_offsets(cu_seq_lens: Any, batch: int, tokens: int) -> Tensor | None:
    """Ids of [batch, tokens] for offsets that count through all rows, or None if they do not."""
    offsets = torch.as_tensor(cu_seq_lens)
    indices = torch.arange(batch * tokens, device=offsets.device)
    if values_are_hidden(offsets):
        # ONNX has no binary search. Offsets that do not fit give one document, and hide nothing.
        ids = (indices[:, None] >= offsets[1:]).sum(1) * (offsets[-1] == batch * tokens)
        return ids.view(batch, tokens)
    if offsets.ndim != 1 or len(offsets) < 2 or offsets[0] != 0 or (offsets.diff() < 0).any():
        raise ValueError(f"flashway: cu_seq_lens is {offsets}; expected offsets that rise from 0")
    if offsets[-1] != batch * tokens:
        return None
    return torch.searchsorted(offsets[1:].long(), indices, right=True).view(batch, tokens)


def positions_within(documents: Tensor) -> Tensor:
    """Each token's distance from the start of its document. The ids must not fall along a row."""
    documents = documents.contiguous()
    return torch.arange(documents.shape[1]) - torch.searchsorted(documents, documents)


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


def _is_matrix(value: Any) -> bool:
    return isinstance(value, Tensor) and value.ndim == 2
