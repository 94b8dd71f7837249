"""PyTorch's scaled_dot_product_attention, with its broadcasting, on the fused kernels."""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .._core import numpy_frontend
from .._core.masks import Causal, Mask
from .._core.serialise import serialise
from . import _frontend
from ._operators import forward

_ANY = np.empty((1, 1, 1, 1), np.float32)
_SIMPLE_CODES = {
    (causal, scale is not None): serialise(
        numpy_frontend,
        _ANY,
        _ANY,
        _ANY,
        Causal() if causal else None,
        layout="bhsd",
        scale=scale,
        positions="top_left",
    ).code
    for causal in (False, True)
    for scale in (None, 1.0)
}


def scaled_dot_product_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """`torch.nn.functional.scaled_dot_product_attention`, with every case fused.

    That includes dropout, a mask with a gradient, any number of batch axes and a V of another size.
    A mask may go with `is_causal`. A row that the mask hides wholly gives 0.
    """
    if attn_mask is None and dropout_p == 0 and _is_simple(query, key, value, scale, enable_gqa):
        code = _SIMPLE_CODES[bool(is_causal), scale is not None]
        return forward((query, key, value), code, (scale or 0.0, 0.0, 0.0), False)[0]
    for name, x in (("query", query), ("key", key), ("value", value)):
        if _frontend.asarray(name, x).ndim < 2:
            raise ValueError(
                f"flashway: {name} has shape {tuple(x.shape)}; expected 2 axes or more"
            )
    query, key, value = _frontend.autocast(query, key, value)
    if not query.dtype == key.dtype == value.dtype:
        raise TypeError(
            f"flashway: query, key and value have the types {query.dtype}, {key.dtype} and "
            f"{value.dtype}; expected one type"
        )
    mask: Mask | None = Causal() if is_causal else None
    positions = "top_left"
    if attn_mask is not None and hasattr(
        attn_mask, "variant"
    ):  # A CausalBias, which has no elements.
        if is_causal:
            raise ValueError("flashway: is_causal cannot go with a CausalBias")
        positions = "bottom_right" if attn_mask.variant.name == "LOWER_RIGHT" else "top_left"
        mask, attn_mask = Causal(), None

    batch = None
    if not _is_plain(query, key, value, enable_gqa):
        query, key, value, attn_mask, batch = _broadcast(query, key, value, attn_mask, enable_gqa)
    v_dim = value.shape[-1]
    query, key, value = (
        x if x.shape[-1] else torch.nn.functional.pad(x, (0, 1)) for x in (query, key, value)
    )
    bias = None
    if attn_mask is not None and attn_mask.dtype == torch.bool:
        mask = attn_mask if mask is None else mask & attn_mask
    else:
        bias = attn_mask
    options: dict[str, Any] = {"bias": bias, "scale": scale, "positions": positions}
    drops_all = dropout_p == 1
    call = serialise(
        _frontend,
        query,
        key,
        value,
        mask,
        layout="bhsd",
        dropout=0.0 if drops_all else dropout_p,
        **options,
    )
    out, _ = _frontend.attend(call, False)
    if drops_all or v_dim == 0:
        out = out[..., :v_dim] * 0
    return out if batch is None else out.reshape(*batch, *out.shape[2:])


def _is_simple(query: Tensor, key: Tensor, value: Tensor, scale: Any, enable_gqa: bool) -> bool:
    """Whether a call can skip the rest. For a step of decoding, that costs more than the kernel."""
    if not _frontend.is_unobserved([query, key, value]) or torch.is_autocast_enabled("cpu"):
        return False
    if (
        query.is_neg()
        or key.is_neg()
        or value.is_neg()
        or not (scale is None or type(scale) is float)
    ):
        return False
    return (
        query.dtype is key.dtype is value.dtype is not torch.float64
        and not query.is_nested
        and query.layout is key.layout is value.layout is torch.strided
        and _is_plain(query, key, value, enable_gqa)
        and query.numel() * value.numel() > 0
    )


def _is_plain(query: Tensor, key: Tensor, value: Tensor, enable_gqa: bool) -> bool:
    q, k, v = query.shape, key.shape, value.shape
    if not (len(q) == len(k) == len(v) == 4 and q[0] == k[0] == v[0] and k[1] == v[1]):
        return False
    return bool(k[1] > 0 and (enable_gqa or q[1] == k[1] or k[1] == 1))


def _broadcast(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, enable_gqa: bool
) -> tuple[Tensor, Tensor, Tensor, Tensor | None, tuple[int, ...]]:
    """The tensors with four axes, and the axes that the result has before its last two."""
    leading = [x.shape[:-2] for x in (query, key, value)]
    if enable_gqa:
        if not all(leading) or any(not axes[-1] or leading[0][-1] % axes[-1] for axes in leading):
            raise ValueError(
                "flashway: enable_gqa needs key and value heads that divide the query's"
            )
        leading = [(*axes[:-1], leading[0][-1]) for axes in leading]
    try:
        batch = tuple(torch.broadcast_shapes(*leading))
    except RuntimeError:
        raise ValueError(
            f"flashway: the shapes {tuple(query.shape)}, {tuple(key.shape)} and "
            f"{tuple(value.shape)} do not broadcast; for grouped heads, pass enable_gqa=True"
        ) from None
    rows, heads = batch[:-1], batch[-1] if batch else 1

    def heads_of(x: Tensor) -> int:
        return int(x.shape[-3]) if x.ndim > 2 else 1

    def with_four_axes(x: Tensor, heads: int) -> Tensor:
        if heads_of(x) not in (1, heads) and heads > 0:
            x = x.repeat_interleave(heads // heads_of(x), -3)
        last = (heads, *x.shape[-2:])
        return x.expand(*rows, *last).reshape(math.prod(rows), *last)

    kv_heads = math.lcm(heads_of(key), heads_of(value))
    if heads == 0:  # The kernels want a KV head even then.
        key, value, kv_heads = (
            *(x.sum(-3, keepdim=True) if x.ndim > 2 else x for x in (key, value)),
            1,
        )
    if mask is not None and mask.ndim > 3:
        if mask.ndim > len(batch) + 2 or any(
            m not in (1, n) for m, n in zip(mask.shape[-4::-1], rows[::-1], strict=False)
        ):
            raise ValueError(
                f"flashway: attn_mask has shape {tuple(mask.shape)}; "
                f"expected it to broadcast to the batch {batch}"
            )
        mask = with_four_axes(mask, heads_of(mask))
    query, key, value = (
        with_four_axes(query, heads),
        with_four_axes(key, kv_heads),
        with_four_axes(value, kv_heads),
    )
    return query, key, value, mask, batch
