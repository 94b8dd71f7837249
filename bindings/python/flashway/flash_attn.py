"""FlashAttention 2's functions, for PyTorch tensors on the CPU.

They have its arguments and conventions: the last query lines up with the last key, a side of
`window_size` that is -1 is unbounded, and a row without keys has the output 0 and the `lse` +inf.
They also take float32, any head size and any page size. Results are always deterministic, and the
`max_seqlen` arguments, which size a GPU's launch, are not needed.
"""

from typing import Any

from ._core.requirements import require

require("torch")

import torch
from torch import Tensor

from ._core.arguments import Lengths
from ._core.call import SerialisedCall
from ._core.masks import Window
from ._core.plans import Plan, planned
from ._core.serialise import flag, serialise
from .torch import _frontend as torch_frontend
from .torch._kv_cache_update import append, rotated, within

__all__ = [
    "flash_attn_func",
    "flash_attn_kvpacked_func",
    "flash_attn_qkvpacked_func",
    "flash_attn_varlen_func",
    "flash_attn_varlen_kvpacked_func",
    "flash_attn_varlen_qkvpacked_func",
    "flash_attn_with_kvcache",
]

_Sides = tuple[int, int]


def _serialise(tensors: tuple[Tensor, ...], settings: Any, options: Any) -> SerialisedCall:
    dropout, scale, causal, window_size, cap, slopes = settings
    left, right = (None if side < 0 else int(side) for side in window_size)
    q, k, v = tensors
    window = Window(left, 0 if causal else right)
    options = {"scale": scale, "soft_cap": cap, "alibi_slopes": slopes, **options}
    return serialise(
        torch_frontend, q, k, v, window, dropout=dropout, positions="bottom_right", **options
    )


def _with_their_lse(out: Tensor, lse: Tensor) -> tuple[Tensor, Tensor]:
    return out, lse.masked_fill(lse == -torch.inf, torch.inf)


def _plan(with_lse: bool, *arguments: Any) -> Plan:
    call = _serialise(*arguments)
    if with_lse and call.reals[2] > 0:
        raise NotImplementedError(
            "flashway: return_attn_probs cannot return dropout's mask, which is never stored"
        )
    return Plan(torch_frontend.forward_for(call, with_lse), call.arrays)


def _attend(tensors: tuple[Tensor, ...], settings: Any, with_lse: bool, **options: Any) -> Any:
    out, lse = planned(torch_frontend.settings(), _plan, with_lse, tensors, settings, options)
    if "lengths" in options:
        out, lse = out[0], lse[0]
    return (*_with_their_lse(out, lse), out.new_empty(0)) if with_lse else out


def _unpacked(name: str, packed: Tensor, count: int) -> tuple[Tensor, ...]:
    if packed.ndim < 4 or packed.shape[-3] != count:
        raise ValueError(
            f"flashway: {name} has shape {tuple(packed.shape)}; expected [..., {count}, heads, dim]"
        )
    return tuple(packed.unbind(-3))


def flash_attn_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: _Sides = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """q, k and v are [batch, seq, heads, dim]. `alibi_slopes` is [heads] or [batch, heads].

    With `return_attn_probs` it returns the output, `lse` and an empty tensor.
    """
    settings = (dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes)
    return _attend((q, k, v), settings, return_attn_probs)


def flash_attn_kvpacked_func(
    q: Tensor,
    kv: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: _Sides = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """`flash_attn_func`, for a kv of [batch, seq, 2, heads, dim]."""
    settings = (dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes)
    return _attend((q, *_unpacked("kv", kv, 2)), settings, return_attn_probs)


def flash_attn_qkvpacked_func(
    qkv: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: _Sides = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """`flash_attn_func`, for a qkv of [batch, seq, 3, heads, dim]."""
    settings = (dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes)
    return _attend(_unpacked("qkv", qkv, 3), settings, return_attn_probs)


def _varlen(tensors: tuple[Tensor, ...], starts: Any, *arguments: Any, table: Any = None) -> Any:
    q, k, v = tensors
    tensors = (q[None], k[None], v[None]) if table is None else (q[None], k, v)
    return _attend(tensors, *arguments, lengths=Lengths.packed(*starts), pages=table)


def flash_attn_varlen_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: _Sides = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    block_table: Tensor | None = None,
) -> Any:
    """Sequences lie end to end in [tokens, heads, dim], and `lse` is [heads, tokens].

    With a `block_table`, k and v are [pages, page size, heads, dim], and have no gradients.
    """
    settings = (dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes)
    starts = cu_seqlens_q, cu_seqlens_k
    return _varlen((q, k, v), starts, settings, return_attn_probs, table=block_table)


def flash_attn_varlen_kvpacked_func(
    q: Tensor,
    kv: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: _Sides = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """`flash_attn_varlen_func`, for a kv of [tokens, 2, heads, dim]."""
    settings = (dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes)
    starts = cu_seqlens_q, cu_seqlens_k
    return _varlen((q, *_unpacked("kv", kv, 2)), starts, settings, return_attn_probs)


def flash_attn_varlen_qkvpacked_func(
    qkv: Tensor,
    cu_seqlens: Tensor,
    max_seqlen: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: _Sides = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """`flash_attn_varlen_func`, for a qkv of [tokens, 3, heads, dim]."""
    settings = (dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes)
    return _varlen(_unpacked("qkv", qkv, 3), (cu_seqlens, cu_seqlens), settings, return_attn_probs)


def flash_attn_with_kvcache(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    k: Tensor | None = None,
    v: Tensor | None = None,
    rotary_cos: Tensor | None = None,
    rotary_sin: Tensor | None = None,
    cache_seqlens: int | Tensor | None = None,
    cache_batch_idx: Tensor | None = None,
    cache_leftpad: Tensor | None = None,
    block_table: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: _Sides = (-1, -1),
    softcap: float = 0.0,
    rotary_interleaved: bool = True,
    alibi_slopes: Tensor | None = None,
    num_splits: int = 0,
    return_softmax_lse: bool = False,
) -> Any:
    """Writes k and v into the caches at `cache_seqlens`, in place, and attends to the caches.

    The caches are [rows, slots, heads, dim], or pages for a `block_table`. `cache_seqlens` counts
    the slots that `cache_leftpad` skips. The rotary tables turn k and q by their positions; without
    `causal` or a window, all queries take the first new position. Nothing is written if an argument
    is refused. There is no backward.
    """
    if num_splits not in (0, 1):
        raise ValueError(
            f"flashway: num_splits is {num_splits}; expected 0 or 1, as flashway splits by itself"
        )
    if (k is None) != (v is None) or (rotary_cos is None) != (rotary_sin is None):
        raise ValueError("flashway: k goes with v, and rotary_cos with rotary_sin")
    if (k is None and rotary_cos is not None) or (k is not None and cache_seqlens is None):
        raise ValueError("flashway: rotary_cos needs new k and v, and those need cache_seqlens")
    if cache_batch_idx is not None and block_table is not None:
        raise ValueError("flashway: cache_batch_idx cannot go with a block_table")
    return_softmax_lse = flag("return_softmax_lse", return_softmax_lse)
    batch = q.shape[0]
    table = block_table if cache_batch_idx is None else cache_batch_idx[:, None]
    caches = (k_cache[:batch], v_cache[:batch]) if table is None else (k_cache, v_cache)
    ends = (
        torch.full((batch,), cache_seqlens, device="cpu")
        if isinstance(cache_seqlens, int)
        else cache_seqlens
    )

    with torch.no_grad(), torch.autocast("cpu", enabled=False):  # A cast would copy the caches.
        new = None
        if k is not None and v is not None and ends is not None:
            _check_new_tokens(batch, ends, (k, v), caches)
            positions = ends[:, None] + torch_frontend.arange(k.shape[1])
            if rotary_cos is not None and rotary_sin is not None:
                in_order = causal or tuple(window_size) != (-1, -1)
                q_positions = ends[:, None] + torch_frontend.arange(q.shape[1] if in_order else 1)
                problem = "rotary_cos has no row for a new token's position"
                q_positions = within(q_positions, rotary_cos.shape[0], problem)
                positions = within(positions, rotary_cos.shape[0], problem)
                q = rotated(q, rotary_cos, rotary_sin, q_positions, rotary_interleaved)
                k = rotated(k, rotary_cos, rotary_sin, positions, rotary_interleaved)
            new, ends = (k, v), ends + k.shape[1]

        settings = (0.0, softmax_scale, causal, window_size, softcap, alibi_slopes)
        lengths = Lengths.ranges(kv_begin=cache_leftpad, kv_end=ends)
        call = _serialise((q, *caches), settings, {"lengths": lengths, "pages": table})
        if new is not None:
            append(call, new, positions, table)
        out, lse = torch_frontend.forward_for(call, return_softmax_lse)(*call.arrays)
    return _with_their_lse(out, lse) if return_softmax_lse else out


def _check_new_tokens(
    batch: int, ends: Tensor, new: tuple[Tensor, ...], caches: tuple[Tensor, ...]
) -> None:
    if ends.shape != (batch,) or ends.is_floating_point():
        raise ValueError(
            f"flashway: cache_seqlens is {ends.dtype} of shape {tuple(ends.shape)}; "
            f"expected {batch} integers"
        )
    for name, tokens, cache in zip("kv", new, caches, strict=True):
        shape = (batch, *new[0].shape[1:2], *cache.shape[2:])
        if torch_frontend.asarray(name, tokens).shape != shape or tokens.dtype != cache.dtype:
            raise ValueError(
                f"flashway: {name} is {tokens.dtype} of shape {tuple(tokens.shape)}; "
                f"expected {cache.dtype} of shape {shape}"
            )
