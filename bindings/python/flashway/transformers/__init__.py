"""Importing this module gives transformers `attn_implementation="fw"`.

The name avoids "flash" and "sdpa", which transformers takes for those implementations.
"""

from typing import Any

from .._core.requirements import require

require("torch", "transformers")

import torch
from torch import Tensor
from transformers import AttentionInterface, AttentionMaskInterface

from .._api.attention import weights
from .._core.masks import Causal
from .._core.serialise import serialise
from ..torch import _frontend as torch_frontend
from ._cache import PagedCache
from ._lazy import plain, source_of
from ._masks import make_mask

__all__ = ["PagedCache"]

# Arguments by which some models change the result, in ways that flashway does not compute.
_REFUSED = ("indices", "block_indices", "sinks", "head_mask")


def _attention(
    module: torch.nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None = None,
    dropout: float = 0.0,
    scaling: float | None = None,
    is_causal: bool | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    position_bias: Tensor | None = None,
    output_attentions: bool | None = False,
    **extras: Any,
) -> tuple[Tensor, Tensor | None]:
    """The other extras, such as `sliding_window`, repeat what the mask says."""
    for name in _REFUSED:
        if extras.get(name) is not None and extras[name] is not False:
            raise NotImplementedError(
                f'flashway: {type(module).__name__} passes {name}, which "fw" does not compute; '
                'use attn_implementation="eager"'
            )
    mask: Any = None
    positions: Any = None
    bias = position_bias
    if attention_mask is not None and (source := source_of(attention_mask)):
        if attention_mask.shape[2:] != (query.shape[2], key.shape[2]):
            raise ValueError(
                f"flashway: {type(module).__name__} has {query.shape[2]} queries and "
                f"{key.shape[2]} keys, but its mask has shape {tuple(attention_mask.shape)}"
            )
        mask, positions = source
    elif attention_mask is None:
        if query.shape[2] > 1 and (
            getattr(module, "is_causal", False) if is_causal is None else is_causal
        ):
            mask, positions = Causal(), "top_left"
    elif attention_mask.dtype == torch.bool:
        mask = attention_mask
    else:
        bias = plain(attention_mask) if bias is None else bias + attention_mask
    options: dict[str, Any] = {
        "layout": "bhsd",
        "scale": scaling,
        "soft_cap": softcap,
        "bias": bias,
        "sinks": s_aux,
        "dropout": dropout,
    }
    keys, values = source_of(key), source_of(value)
    found = None
    if keys and values and keys.cache is values.cache and (keys.side, values.side) == (0, 1):
        out, lse = keys.cache.attend(keys.sequences, query, mask, return_lse=True, **options)
        if output_attentions:
            found = keys.cache.weights(keys.sequences, query, lse, mask, **options)
    else:
        options["positions"] = positions
        call = serialise(torch_frontend, query, plain(key), plain(value), mask, **options)
        out, lse = torch_frontend.attend(call, bool(output_attentions))
        if output_attentions:
            found = weights(query, plain(key), lse, mask, **options)
    return out.transpose(1, 2).contiguous(), None if found is None else found.to(query.dtype)


AttentionInterface.register("fw", _attention)
AttentionMaskInterface.register("fw", make_mask)
