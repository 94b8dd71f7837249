"""AMD's attention operator for PyTorch, forward only."""

from functools import partial
from typing import Any

import torch
import zentorch

import torch_ways
from cases import Case, Tensors, Ways, group_choices


def version() -> str:
    return str(zentorch.__version__)


def attend(*tensors: Any, attn_mask: Any, is_causal: bool, enable_gqa: bool) -> Any:
    """It takes groups of heads without being told."""
    return torch.ops.zentorch.zentorch_sdpa(*tensors, is_causal=is_causal, attn_mask=attn_mask)[0]


def ways(case: Case, tensors: Tensors, threads: int) -> Ways:
    if case.direction != "forward" or case.masking is None:
        return {}
    torch.set_num_threads(threads)
    attempt = partial(torch_ways.attempt, case, tensors, function=attend)
    return {f"{groups} KV heads": partial(attempt, groups) for groups in group_choices(case)}
