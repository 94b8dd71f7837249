"""The fused operator that `MultiheadAttention` and the encoder layers call for inference."""

import itertools

import torch
from torch import Tensor
from torch.nn.functional import linear

from .._core.arguments import Lengths
from .._core.serialise import serialise
from . import _frontend, _private

_KEY_PADDING_MASK = 1


def obstacle(query: Tensor, key: Tensor, value: Tensor, need_weights: bool) -> str | None:
    """Why PyTorch has to run this call, if it has to."""
    if need_weights:
        return "need_weights=True"
    if not (
        query.is_set_to(key) and query.is_set_to(value)
        if not query.is_nested
        else query is key is value
    ):
        return "fused multi-head attention to other tokens"
    return "an empty tensor" if query.numel() == 0 else None


def self_attention(
    x: Tensor,
    heads: int,
    projections: tuple[Tensor, Tensor, Tensor, Tensor],
    mask: Tensor | None,
    mask_type: int | None,
) -> Tensor:
    """`projections` are the weight and the bias of the input's projection, then the output's.

    As in PyTorch's operator, any mask value but 0 hides its pair, and a query with no key gets NaN.
    """
    lengths = None
    tokens = x
    if x.is_nested:
        x = x.contiguous()
        starts = [0, *itertools.accumulate(_private.nested_lengths(x))]
        tokens, lengths = x.values().view(1, starts[-1], -1), Lengths.packed(starts, starts)
    visible = None
    if mask is not None:
        visible = _without_repeats(mask) == 0
        if mask_type == _KEY_PADDING_MASK and mask.ndim == 2:
            visible = visible[:, None, None, :]
    q, k, v = linear(tokens, *projections[:2]).unflatten(-1, (3, heads, -1)).unbind(2)
    call = serialise(_frontend, q, k, v, visible, lengths=lengths)
    out, lse = _frontend.forward_for(call, True)(*call.arrays)
    if mask is not None and (is_empty := lse.isneginf()).any():
        out = out.masked_fill(is_empty.transpose(1, 2)[..., None], torch.nan)
    out = linear(out.flatten(2), *projections[2:])
    return _private.nested_like(x, out) if x.is_nested else out


def _without_repeats(mask: Tensor) -> Tensor:
    return mask[tuple(slice(1 if stride == 0 else None) for stride in mask.stride())]
