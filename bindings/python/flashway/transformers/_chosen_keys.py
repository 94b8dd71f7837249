"""Reads the keys that a model's indexer chose, in a form from which the kernels gather them."""

from typing import Any

import torch
from torch import Tensor

from ._modes import NAME
from ._private import implementation_of

_COUNTS = "flashway_token_counts"


def pass_on_token_counts(model: torch.nn.Module) -> None:
    """MiniMax M3's layers keep their mask from an attention function, so a hook hands it over."""
    for layer in model.modules():
        has_blocks = hasattr(getattr(layer, "indexer", None), "block_size")
        if has_blocks and not hasattr(layer, "flashway_hook"):
            layer.register_forward_pre_hook(_add_token_counts, with_kwargs=True)
            layer.flashway_hook = True


def _add_token_counts(layer: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    if implementation_of(layer) != NAME:
        return None
    return args, {**kwargs, _COUNTS: args[2] if len(args) > 2 else kwargs["attention_mask"]}


def lists_of_blocks(layer: Any, keys: int, arguments: dict[str, Any]) -> Tensor:
    """Takes `block_indices` out of the arguments, and lists those blocks' visible keys."""
    blocks, counts = arguments.pop("block_indices"), arguments.pop(_COUNTS, None)
    if counts is None or counts.ndim != 2 or counts.is_floating_point():
        raise NotImplementedError(
            f"flashway: {type(layer).__name__} gives block_indices, but not which of their keys "
            'are visible; use attn_implementation="sdpa"'
        )
    # A row counts the real tokens before each slot. A static cache's spare slots count below 0.
    slots, spare = counts.shape[1] - 1, -counts[:, :1]
    places = torch.arange(keys, device=counts.device) + spare
    is_token = counts.diff().gather(1, places.clamp(max=slots - 1)) > 0
    own_slots = torch.arange(slots - blocks.shape[2], slots, device=counts.device) - spare

    size = layer.indexer.block_size
    lists = (blocks[..., None] * size + torch.arange(size, device=blocks.device)).flatten(-2)
    inside = lists.clamp(0, keys - 1)
    is_shown = is_token.gather(1, inside.flatten(1)).view_as(lists) & (inside == lists)
    return torch.where(is_shown & (lists <= own_slots[:, None, :, None]), lists, -1)


def as_bools(lists: Tensor, heads: int, keys: int) -> Tensor:
    """The mask that the lists stand for, for a call that is handed back."""
    shown = lists.new_zeros(*lists.shape[:3], 1 + keys, dtype=torch.bool)
    return shown.scatter(-1, lists + 1, True)[..., 1:].repeat_interleave(heads // lists.shape[1], 1)


def as_selection(mask: Tensor) -> Tensor:
    """An indexer gives its choice of keys as bools only to "sdpa", whose empty rows are 0.

    The kernels gather by -inf, and lists of the same keys were measured to be no faster.
    """
    if mask.dtype == torch.bool:
        return mask
    return mask.masked_fill(mask == torch.finfo(mask.dtype).min, -torch.inf)
