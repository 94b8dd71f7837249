"""transformers' continuous batching, whose step packs several requests into one row."""

import functools
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedModel
from transformers.generation.continuous_batching import ContinuousBatchingManager
from transformers.generation.continuous_batching.utils import build_attention_mask

from .._core.arguments import Lengths, Positions
from .._core.masks import Causal, Window
from ..torch._private import is_under_compile
from ._lazy import LazyTensor, Recipe, plain
from ._masks import MaskSource
from ._private import implementation_of


def allow_continuous_batching(name: str) -> None:
    """Wraps the method that refuses any implementation but transformers' own."""
    switch = getattr(ContinuousBatchingManager, "switch_to_cb_friendly_attn", None)
    if switch is None:  # Older releases update their cache inside the attention function.
        return

    @functools.wraps(switch)
    def unless_ours(manager: Any, model: PreTrainedModel, *args: Any, **kwargs: Any) -> None:
        if implementation_of(model) != name:
            switch(manager, model, *args, **kwargs)

    ContinuousBatchingManager.switch_to_cb_friendly_attn = unless_ours


def is_step_without_masks(arguments: dict[str, Any]) -> bool:
    return "read_index" in arguments and arguments.get("attention_mask") is None


def with_masks(model: PreTrainedModel, arguments: dict[str, Any]) -> dict[str, Any]:
    """Adds the masks that "sdpa" would have been given: one for each type of layer."""
    make = _plain_mask if is_under_compile() else _lazy_mask
    masks = {}
    for kind, kv_starts in arguments["cu_seq_lens_k"].items():
        read = arguments["read_index"][arguments["cache"].cache_allocators[kind].index]
        config = model.config.get_text_config()
        window = config.sliding_window if kind == "sliding_attention" else None
        queries = arguments["input_ids"].shape[1]
        shape = (1, 1, queries, read.shape[0] or queries)
        masks[kind] = make(shape, model.dtype, arguments["cu_seq_lens_q"], kv_starts, window)
    given = masks if len(masks) > 1 else masks.popitem()[1]
    return {**arguments, "attention_mask": given, "is_causal": False}


def _lazy_mask(
    shape: tuple[int, ...],
    dtype: torch.dtype,
    q_starts: Tensor,
    kv_starts: Tensor,
    window: int | None,
) -> Tensor:
    def make() -> Tensor:
        dense = torch.full(shape, torch.finfo(dtype).min, dtype=dtype, device=q_starts.device)
        build_attention_mask(dense, q_starts.tolist(), kv_starts.tolist(), window or 1)
        return dense

    if not q_starts.is_cpu:
        return make()
    mask = Window.causal(window) if window else Causal()
    source = MaskSource(mask, Positions.bottom_right(), Lengths.packed(q_starts, kv_starts))
    return LazyTensor(shape, dtype, Recipe(source, make))


@torch.compiler.disable
def _plain_mask(*arguments: Any) -> Tensor:
    return plain(_lazy_mask(*arguments))
