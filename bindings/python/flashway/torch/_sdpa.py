"""PyTorch's scaled_dot_product_attention, with its broadcasting, on the fused kernels."""

import math
from typing import Any

import torch
from torch import Tensor

from .._core.masks import Causal, DenseMask, Mask
from .._core.native import type_name
from .._core.plans import Plan, planned
from .._core.serialise import serialise
from .._core.stats import count_fallback
from . import _frontend, _private
from ._operators import FLOAT_TYPES

REFUSED = "arguments that flashway refuses"
# Releases of PyTorch differ in these.
_FUSES_THREE_AXES = _private.fuses_shapes((2, 2, 2), (2, 2, 2))
_FUSES_ONE_KV_HEAD = _private.fuses_shapes((2, 2, 2, 2), (2, 1, 2, 2))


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
    A mask may go with `is_causal`. What flashway cannot serve, such as float64, goes to PyTorch's
    function, and `flashway.stats()` counts it.
    """
    arguments = (query, key, value, attn_mask, dropout_p, is_causal, scale, enable_gqa)
    out: Tensor = planned(_private.settings(), _plan_or_hand_back, *arguments)
    return out


def _plan_or_hand_back(*arguments: Any) -> Plan:
    for name, x in zip(("query", "key", "value", "attn_mask"), arguments, strict=False):
        if not isinstance(x, Tensor) and (x is not None or name != "attn_mask"):
            raise TypeError(f"flashway: {name} is a {type(x).__name__}; expected a tensor")
    query, key, value, attn_mask, *_, scale, enable_gqa = arguments
    reason = obstacle(query, key, value, None if _is_causal_bias(attn_mask) else attn_mask)
    if not reason:
        return plan(*arguments)
    if not torch.compiler.is_dynamo_compiling():
        count_fallback(reason)
    theirs = torch.nn.functional.scaled_dot_product_attention
    return Plan(lambda: theirs(*arguments[:6], scale=scale, enable_gqa=enable_gqa), ())


def type_obstacle(tensor: Tensor) -> str | None:
    return None if tensor.dtype in FLOAT_TYPES else type_name(tensor.dtype)


def obstacle(first: Tensor, *others: Tensor | None) -> str | None:
    """Why PyTorch has to run a call on these tensors, if it has to."""
    for x in (first, *others):
        if x is None:
            continue
        if x.is_nested or x.layout != torch.strided:
            return "a nested or sparse tensor"
        if not (x.is_cpu or x.is_meta):
            return "not on the CPU"
        if _private.has_dispatch_of_its_own(x):
            return f"a tensor of the class {type(x).__name__}"
    if not torch.compiler.is_dynamo_compiling() and _private.settings() is None:
        if torch.onnx.is_in_onnx_export():
            return "export to ONNX"
        if any(_private.functionalizing_levels()[:-1]):
            return "a transform within torch.func.functionalize"
    return type_obstacle(first)


def pytorch_fuses(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    dropout_p: float,
    enable_gqa: bool,
) -> bool:
    """Whether PyTorch would take its flash operator, which decides the strides of its result.

    PyTorch's own test for that works neither under vmap nor on a graph that is being traced.
    """
    if dropout_p != 0 or query.is_nested or key.is_nested or value.is_nested:
        return False
    q, k, v = query.shape, key.shape, value.shape
    if not len(q) == len(k) == len(v) or not (len(q) == 4 or (len(q) == 3 and _FUSES_THREE_AXES)):
        return False
    if not (q[:-3] == k[:-3] == v[:-3] and k[-3] == v[-3] and q[-1] == k[-1] == v[-1]):
        return False
    groups = (enable_gqa and k[-3] > 0) or (k[-3] == 1 and _FUSES_ONE_KV_HEAD)
    if q[-2] == 0 or k[-2] == 0 or not (q[-3] == k[-3] or (groups and q[-3] % k[-3] == 0)):
        return False
    if mask is not None and (mask.requires_grad or (len(q) == 4 and mask.ndim not in (2, 4))):
        return False
    if not query.stride(-1) == key.stride(-1) == value.stride(-1) == 1:
        return False
    return torch.compiler.is_dynamo_compiling() or bool(torch.backends.cuda.flash_sdp_enabled())


def _is_causal_bias(mask: Tensor | None) -> bool:
    """Such a tensor has no elements. Its module is slow to import, so this goes by its field."""
    return mask is not None and type(mask) is not Tensor and hasattr(mask, "variant")


def plan(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None,
    dropout_p: float,
    is_causal: bool,
    scale: float | None,
    enable_gqa: bool,
) -> Plan:
    """For tensors that have no obstacle."""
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
    positions = "top_left" if is_causal else None
    if attn_mask is not None and _is_causal_bias(attn_mask):
        if is_causal:
            raise ValueError("flashway: is_causal cannot go with a CausalBias")
        positions = "bottom_right" if attn_mask.variant.name == "LOWER_RIGHT" else "top_left"
        mask, attn_mask = Causal(), None

    batch, strides, has_three_axes = None, None, query.ndim == 3
    if pytorch_fuses(query, key, value, attn_mask, dropout_p, enable_gqa) and query.shape[-1] > 0:
        # PyTorch's fused result lies as `empty_like(query)` does, whatever the query's strides are.
        strides = torch.empty_like(query[None] if has_three_axes else query).stride()
    if not _is_plain(query, key, value, enable_gqa):
        query, key, value, attn_mask, batch = _broadcast(query, key, value, attn_mask, enable_gqa)
    v_dim = value.shape[-1]
    query, key, value = (
        x if x.shape[-1] else torch.nn.functional.pad(x, (0, 1)) for x in (query, key, value)
    )
    bias = None
    if attn_mask is not None and attn_mask.dtype == torch.bool:
        mask = attn_mask if mask is None else mask & DenseMask(attn_mask)
    else:
        bias = attn_mask
    drops_all = dropout_p == 1
    call = serialise(
        _frontend,
        query,
        key,
        value,
        mask,
        layout="bhsd",
        bias=bias,
        finite_bias_hides=False,
        scale=float(scale) if isinstance(scale, Tensor | int) else scale,
        dropout=0.0 if drops_all else float(dropout_p),
        positions=positions,
    )
    forward = _frontend.forward_for(call, False, strides)

    def run(*arrays: Tensor) -> Tensor:
        out: Tensor = forward(*arrays)[0]
        if strides is not None:
            return out[0] if has_three_axes else out
        if drops_all or v_dim == 0:
            out = out[..., :v_dim] * 0
        # PyTorch's unfused result is contiguous, and may be changed in place before backward.
        out = out if batch is None else out.reshape(*batch, *out.shape[2:])
        if out.requires_grad:
            return out.clone(memory_format=torch.contiguous_format)
        return out.contiguous()

    return Plan(run, call.arrays)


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
