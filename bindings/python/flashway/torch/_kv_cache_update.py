"""What flash_attn_with_kvcache does before it attends: rotary embedding, and the append."""

import torch
from torch import Tensor

from . import _private


def rotated(x: Tensor, cos: Tensor, sin: Tensor, positions: Tensor, interleaved: bool) -> Tensor:
    """Rotates the first channels of [batch, seq, heads, dim]. `positions` is [batch, seq or 1]."""
    pairs = cos.shape[-1]
    if cos.ndim != 2 or cos.shape != sin.shape or 2 * pairs > x.shape[-1]:
        raise ValueError(
            f"flashway: rotary_cos and rotary_sin have the shapes {tuple(cos.shape)} and "
            f"{tuple(sin.shape)}; expected [positions, at most {x.shape[-1] // 2}] for both"
        )
    _require_within("rotary_cos has no row for a new token's position", positions, cos.shape[0])
    cos, sin = cos[positions].unsqueeze(2).float(), sin[positions].unsqueeze(2).float()
    turned, rest = x[..., : 2 * pairs].float(), x[..., 2 * pairs :]
    shape, axis = ((pairs, 2), -1) if interleaved else ((2, pairs), -2)
    first, second = turned.unflatten(-1, shape).unbind(axis)
    turned = torch.stack((first * cos - second * sin, first * sin + second * cos), axis)
    return torch.cat((turned.flatten(-2).to(x.dtype), rest), -1)


def slots_of(positions: Tensor, table: Tensor | None, cache: Tensor) -> tuple[Tensor, Tensor]:
    """Where the tokens at these [batch, seq] positions go, along the cache's first two axes."""
    pages, page_size = cache.shape[:2]
    if table is None:
        table = torch.arange(positions.shape[0], device="cpu")[:, None]
    _require_within("the cache has no room for a new token", positions, table.shape[1] * page_size)
    page = table.gather(1, positions // page_size)
    _require_within("a new token's page or cache row does not exist", page, pages)
    return page, positions % page_size


def _require_within(problem: str, indices: Tensor, end: int) -> None:
    within = ((indices >= 0) & (indices < end)).all()
    if torch.compiler.is_compiling():
        _private.assert_in_graph(within, f"flashway: {problem}")
    elif not within:
        raise ValueError(f"flashway: {problem}")
