"""Counts the calls in which `MultiheadAttention` writes attention out, to return its weights."""

import sys
from typing import Any

import torch
from torch.nn import functional

from .._core.stats import count_fallback
from .._core.switch import Undo


def count_calls_with_weights() -> Undo:
    """Wraps a helper of `multi_head_attention_forward`, which tracers know by its identity."""
    check = functional._mha_shape_check

    def check_and_count(query: torch.Tensor, *others: Any) -> Any:
        is_seen = query.is_cpu and not torch.compiler.is_dynamo_compiling()
        if is_seen and sys._getframe(1).f_locals.get("need_weights"):
            count_fallback("need_weights=True")
        return check(query, *others)

    check_and_count.__prepare_scriptable__ = lambda: check  # type: ignore[attr-defined]
    functional._mha_shape_check = check_and_count
    return lambda: setattr(functional, "_mha_shape_check", check)
