"""The short way to the kernels, for an eager call without gradients and with few options.

A step of decoding takes the kernels a few microseconds, and checking and serialising it takes far
longer. But a model repeats its options in every layer and step, so here they are serialised once.
Each function returns None for a call that has to go the usual way.
"""

import functools
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .._core import native, numpy_frontend
from .._core.arguments import Positions
from .._core.codes import Step
from .._core.masks import Causal, Window
from .._core.serialise import serialise
from . import _private
from ._operators import empty_in_order_of

FLOAT_TYPES = (torch.float32, torch.bfloat16, torch.float16)
_ANY = np.empty((1, 1, 1, 1), np.float32)
_NUMBER = (float, type(None))
_SIDE = (int, type(None))
_NO_COUNTS = 0
_APPEND_HEADERS = {
    layout: native.header((heads_first, _NO_COUNTS), (0.0, 0.0, 0.0), 3, torch_threads=True)
    for heads_first, layout in enumerate(("bshd", "bhsd"))
}


def is_unobserved(*tensors: Any) -> bool:
    """Whether nothing would miss the dispatcher, which costs as much as a small call does."""
    if torch.compiler.is_compiling() or _private.is_watched():
        return False
    differentiating = torch.is_grad_enabled()
    for x in tensors:
        if type(x) is not Tensor or not x.is_cpu or (differentiating and x.requires_grad):
            return False
    return True


def are_ready(*tensors: Any) -> bool:
    """Whether the kernels can read these tensors as they are, and nothing else has to see that."""
    if not is_unobserved(*tensors) or torch.is_autocast_enabled("cpu"):
        return False
    for x in tensors:  # noqa: SIM110  A generator would cost as much as the checks.
        if x.layout is not torch.strided or x.is_nested or x.is_neg():
            return False
    return True


def are_operands(first: Tensor, second: Tensor, third: Tensor) -> bool:
    dtype = first.dtype
    return (
        dtype is second.dtype is third.dtype
        and dtype in FLOAT_TYPES
        and first.ndim == second.ndim == third.ndim == 4
    )


def _constants_of(mask: Any) -> tuple[Any, ...] | None:
    """The class and the fields of a mask that has no arrays, and () for no mask."""
    if mask is None:
        return ()
    if type(mask) is Causal:
        return (Causal,)
    if type(mask) is Window and type(mask.left) in _SIDE and type(mask.right) in _SIDE:
        return Window, mask.left, mask.right
    return None


def _are_constants(layout: Any, scale: Any, soft_cap: Any) -> bool:
    """Other types may equal a remembered value, as True equals 1.0, and yet be refused."""
    return type(layout) is str and type(scale) in _NUMBER and type(soft_cap) in _NUMBER


@functools.lru_cache(maxsize=256)
def _header(
    mask: tuple[Any, ...],
    array: torch.dtype | None,
    layout: str,
    scale: float | None,
    soft_cap: float | None,
    positions: str | tuple[int, int] | None,
    precision: str,
    more_arrays: int,
    more_code: tuple[int, ...] = (),
) -> bytes:
    """`array` is the type of a dense mask, or of a bias that is added as PyTorch adds it."""
    call = serialise(
        numpy_frontend,
        _ANY,
        _ANY,
        _ANY,
        _ANY.astype(bool) if array is torch.bool else mask[0](*mask[1:]) if mask else None,
        bias=None if array in (None, torch.bool) else _ANY,
        finite_bias_hides=False,
        layout=layout,
        scale=scale,
        soft_cap=soft_cap,
        positions=Positions.offset(*positions) if isinstance(positions, tuple) else positions,
        precision=precision,
    )
    code = [*call.code, *more_code]
    return native.header(code, call.reals, len(call.arrays) + more_arrays, torch_threads=True)


def _precision_for(q: Tensor) -> str:
    return "bf16" if q.dtype is torch.float32 and _private.allows_bf16() else "tensor"


def attention(
    q: Any, k: Any, v: Any, mask: Any, layout: Any, scale: Any, soft_cap: Any, positions: Any
) -> Tensor | None:
    """`flashway.attention`, with its other options left out."""
    is_dense = type(mask) is Tensor and mask.dtype is torch.bool
    tensors = (q, k, v, mask) if is_dense else (q, k, v)
    if not (are_ready(*tensors) and are_operands(q, k, v)):
        return None
    constants = (() if mask.ndim <= 4 else None) if is_dense else _constants_of(mask)
    if constants is None or not _are_constants(layout, scale, soft_cap):
        return None
    if type(positions) is Positions and positions.kind == "offset":
        positions = positions.q, positions.kv
        if not type(positions[0]) is type(positions[1]) is int:
            return None
    elif positions is not None and type(positions) is not str:
        return None
    array = torch.bool if is_dense else None
    header = _header(constants, array, layout, scale, soft_cap, positions, _precision_for(q), 1)
    batch, second, third, dim = q.shape
    if dim == v.size(3) and q.is_contiguous():
        out = torch.empty_like(q)
    else:
        out = empty_in_order_of(q, (batch, second, third, v.size(3)), q.dtype)
    native.run(Step.FORWARD, header + native.described_tensors(*tensors, out))
    return out


def scaled_dot_product_attention(
    query: Any, key: Any, value: Any, mask: Any, is_causal: Any, scale: Any, enable_gqa: Any
) -> Tensor | None:
    """For a call without dropout that PyTorch would fuse, whose result then lies as its query."""
    tensors = (query, key, value) if mask is None else (query, key, value, mask)
    if not (are_ready(*tensors) and are_operands(query, key, value) and type(scale) in _NUMBER):
        return None
    batch, heads, queries, dim = query.shape
    kv_batch, kv_heads, keys, kv_dim = kv_shape = key.shape
    if not (
        kv_shape == value.shape
        and (batch, dim) == (kv_batch, kv_dim)
        and batch * heads * kv_heads * queries * keys * dim > 0
        and (heads == kv_heads or (enable_gqa and heads % kv_heads == 0))
        and query.stride(3) == key.stride(3) == value.stride(3) == 1
        and _private.allows_flash()
    ):
        return None
    array = None if mask is None else mask.dtype
    if mask is not None and (
        is_causal
        or mask.requires_grad
        or mask.ndim not in (2, 4)
        or array not in (torch.bool, torch.float32, query.dtype)
    ):
        return None
    constants = (Causal,) if is_causal else ()
    header = _header(constants, array, "bhsd", scale, None, "top_left", _precision_for(query), 1)
    out = torch.empty_like(query)
    native.run(Step.FORWARD, header + native.described_tensors(*tensors, out))
    return out


def attend_to_cache(
    ids: bytes,
    q: Any,
    v_dim: int,
    mask: Any,
    layout: Any = "bshd",
    scale: Any = None,
    soft_cap: Any = None,
) -> tuple[bytes, Tensor] | None:
    """The request for `PagedCache.attend`, and the output that it will fill."""
    if not (are_ready(q) and are_operands(q, q, q)):
        return None
    constants = _constants_of(mask)
    if constants is None or not _are_constants(layout, scale, soft_cap):
        return None
    header = _header(
        constants, None, layout, scale, soft_cap, None, _precision_for(q), 2, (_NO_COUNTS,)
    )
    batch, second, third, _ = q.shape
    out = q.new_empty((batch, second, third, v_dim))
    return header + native.described_tensors(q) * 3 + ids + native.described_tensors(out), out


def append_to_cache(ids: bytes, k: Any, v: Any, layout: Any) -> bytes | None:
    """The request for `PagedCache.append`."""
    if not (
        are_ready(k, v)
        and are_operands(k, v, v)
        and type(layout) is str
        and layout in _APPEND_HEADERS
    ):
        return None
    return _APPEND_HEADERS[layout] + ids + native.described_tensors(k, v)
