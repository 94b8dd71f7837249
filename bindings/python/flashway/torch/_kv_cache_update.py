"""What flash_attn_with_kvcache does before it attends: rotary embedding, and the append.

Nothing may be written before every check has passed, and a compiler may move a check that has no
result. So each check is an operator whose result the writes need. Exported programs hold the two.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .._core.call import SerialisedCall
from .._core.codes import Step
from ._operators import Code, Reals, library, run, slice_by_slice
from ._private import is_recorded, is_unobserved


def _checked_indices(indices: Tensor, end: int, problem: str) -> Tensor:
    if ((indices < 0) | (indices >= end)).any():
        raise ValueError(f"flashway: {problem}")
    return indices.clone()


def _zero(*_: Any) -> Tensor:
    return torch.zeros((), dtype=torch.int64, device="cpu")


def _checked_zero(arrays: Sequence[Tensor], code: Code, reals: Reals) -> Tensor:
    run(Step.CHECK, code, reals, arrays)
    return _zero()


def _check_each_slice(info: Any, in_dims: Any, arrays: list[Tensor], *rest: Any) -> Any:
    (zeros,) = slice_by_slice(lambda x: [_check(x, *rest)], info.batch_size, arrays, in_dims[0])
    return zeros.sum(), None


for _schema, _kernel, _fake in (
    ("within(Tensor indices, SymInt end, str problem)", _checked_indices, lambda x, *_: x.clone()),
    ("check(Tensor[] arrays, SymInt[] code, float[] reals)", _checked_zero, _zero),
):
    _name = library.define(f"{_schema} -> Tensor", tags=(torch.Tag.pt2_compliant_tag,))
    library.impl(_name, _kernel, "CPU")
    torch.library.register_fake(f"flashway::{_name}", _fake, lib=library)
_check = torch.ops.flashway.check.default
torch.library.register_vmap(_check, _check_each_slice, lib=library)


def within(indices: Tensor, end: int, problem: str) -> Tensor:
    """The indices, which are refused unless they are from 0 up to `end`."""
    check = _checked_indices if is_unobserved(indices) else torch.ops.flashway.within.default
    return check(indices, end, problem)


def rotated(x: Tensor, cos: Tensor, sin: Tensor, positions: Tensor, interleaved: bool) -> Tensor:
    """Rotates the first channels of [batch, seq, heads, dim]. `positions` is [batch, seq or 1]."""
    pairs = cos.shape[-1]
    if cos.ndim != 2 or cos.shape != sin.shape or 2 * pairs > x.shape[-1]:
        raise ValueError(
            f"flashway: rotary_cos and rotary_sin have the shapes {tuple(cos.shape)} and "
            f"{tuple(sin.shape)}; expected [positions, at most {x.shape[-1] // 2}] for both"
        )
    cos, sin = cos[positions].unsqueeze(2).float(), sin[positions].unsqueeze(2).float()
    turned, rest = x[..., : 2 * pairs].float(), x[..., 2 * pairs :]
    shape, axis = ((pairs, 2), -1) if interleaved else ((2, pairs), -2)
    first, second = turned.unflatten(-1, shape).unbind(axis)
    turned = torch.stack((first * cos - second * sin, first * sin + second * cos), axis)
    return torch.cat((turned.flatten(-2).to(x.dtype), rest), -1)


def append(
    call: SerialisedCall, new: Sequence[Tensor], positions: Tensor, table: Tensor | None
) -> None:
    """Writes new keys and values into those of the call, at [batch, seq] positions."""
    q, *caches = call.arrays[:3]
    pages, page_size = caches[0].shape[:2]
    if table is None:
        table = torch.arange(positions.shape[0], device="cpu")[:, None]
    positions = within(
        positions, table.shape[1] * page_size, "the cache has no room for a new token"
    )
    page = table.gather(1, positions // page_size)
    page = within(page, pages, "a new token's page or cache row does not exist")
    if any(x.is_meta != q.is_meta for x in (*call.arrays, *new)):
        raise ValueError("flashway: some arguments are on the CPU, and some on meta")
    # PyTorch refuses such a write only after making it.
    if not (is_recorded() or torch.is_inference_mode_enabled()) and any(
        map(Tensor.is_inference, caches)
    ):
        raise ValueError(
            "flashway: a cache that was made in inference_mode takes tokens only there"
        )
    check = _checked_zero if is_unobserved(*call.arrays) else _check
    slots = page + check(call.arrays, call.code, call.reals), positions % page_size
    for cache, tokens in zip(caches, new, strict=True):
        cache[slots] = tokens
