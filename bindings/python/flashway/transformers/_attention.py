"""The attention function that transformers calls for "fw"."""

from typing import Any

import torch
from torch import Tensor

from .._core.arguments import BlockSizes
from .._core.masks import BlockSparse, Causal, Segments, as_mask
from ._chosen_keys import as_bools, as_selection, lists_of_blocks
from ._default import defaults_to_eager, hand_back
from ._documents import positions_within, restart_chunks
from ._keys import Keys
from ._lazy import origin_of, plain, source_of
from ._masks import MaskSource
from ._modes import is_asked_for_weights, values_are_hidden
from ._obstacles import count_obstacle, find_obstacle
from ._packing import chunk_size_of, documents_of


def attention(
    module: torch.nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None = None,
    **arguments: Any,
) -> tuple[Tensor, Tensor | None]:
    """Arguments that are not read, such as `sliding_window`, repeat what the mask says."""
    get = arguments.get
    cap, sinks, bias = get("softcap"), get("s_aux"), get("position_bias")
    shape, origin = query.shape, origin_of(attention_mask)
    is_eager = defaults_to_eager(type(getattr(module, "config", None)))
    # SDPA has no soft cap and no sinks, so eager attention defines a call with those.
    follows_eager = is_eager or cap is not None or sinks is not None
    is_causal = False
    if attention_mask is None and not is_eager and shape[-2] > 1:  # Only SDPA reads None as causal.
        asked = get("is_causal")
        is_causal = bool(getattr(module, "is_causal", True) if asked is None else asked)
    wants_weights = bool(
        get("output_attentions") or (origin and origin.wants_weights) or is_asked_for_weights()
    )
    # Beside a sink, a row of the lowest numbers is as empty as one of -inf.
    has_empty_rows = not is_eager or sinks is not None
    if attention_mask is not None and has_empty_rows and get("indices") is not None:
        attention_mask = as_selection(attention_mask)
    lists = documents = None
    if attention_mask is None and get("block_indices") is not None:
        lists = lists_of_blocks(module, key.shape[2], arguments)
    elif shape[-2] != 1:  # A model that chooses blocks is run once for each document.
        documents = documents_of(module, query, key, attention_mask, arguments)
    reason = find_obstacle(query, key, value, attention_mask, wants_weights, arguments)
    source: MaskSource | None = source_of(attention_mask) if origin and not reason else None
    if documents and not source and attention_mask is not None:
        size = chunk_size_of(module)
        if size and shape[2] == key.shape[2]:
            attention_mask = restart_chunks(plain(attention_mask), documents[0], size)
    if reason:
        count_obstacle(reason)
        if lists is not None:
            attention_mask = as_bools(lists, shape[1], key.shape[2])
        return hand_back(
            module,
            query,
            plain(key),
            plain(value),
            None if attention_mask is None else plain(attention_mask),
            documents,
            is_causal=is_causal,
            follows_eager=follows_eager,
            wants_weights=wants_weights,
            arguments=arguments,
        )

    options: dict[str, Any] = {
        "layout": "bhsd",
        "finite_bias_hides": False,
        "scale": get("scaling"),
        "soft_cap": cap,
        "sinks": sinks,
        "dropout": (get("dropout") or 0.0) if not is_eager or module.training else 0.0,
    }
    mask: Any = None
    positions: Any = None
    evens_empty_rows = False
    if lists is not None:
        mask = BlockSparse(lists, BlockSizes(1, 1))
    elif attention_mask is None:
        if is_causal:
            mask, positions = Causal(), "top_left"
    elif source:
        mask = source.within(*map(positions_within, documents)) if documents else source.mask
        positions, options["lengths"] = source.positions, source.lengths
        # Where the default hides by adding the lowest number, an empty row weighs all keys alike.
        adds_lowest = sinks is None and (follows_eager or bias is not None)
        evens_empty_rows = adds_lowest and source.padding is not None
    elif attention_mask.dtype != torch.bool:
        bias = plain(attention_mask) if bias is None else bias + attention_mask
    elif bias is not None:
        bias = torch.where(attention_mask, bias, _lowest_of(key, bias))
    elif follows_eager:
        bias = torch.where(attention_mask, query.new_zeros(()), _lowest_of(query))
    else:
        mask = plain(attention_mask)
    if documents:
        mask = as_mask(mask) & Segments(*documents)
    if shape[0] == 1 and (batch := key.shape[0]) > 1:  # Learned queries serve every row.
        query = query.expand(batch, -1, -1, -1)
    keys = Keys(query, key, value, positions, options)
    out, lse = keys.attend(query, mask, bias, wants_weights or evens_empty_rows)
    found = keys.weights(query, lse, mask, bias).to(query.dtype) if wants_weights else None
    if evens_empty_rows and (values_are_hidden(empty := lse[:, 0].isneginf()) or empty.any()):
        if follows_eager:  # It adds in the logits' own type, which leaves nothing of them.
            even = keys.attend_to_all(query, empty, bias, torch.finfo(torch.float32).min)
        else:
            even = keys.attend_to_all(query, empty, None, _lowest_of(key, bias))
        out = torch.where(empty[:, None, :, None], even, out)
        if found is not None:
            found = found.masked_fill(empty[:, None, :, None], 1 / key.shape[2])
    return out.transpose(1, 2).contiguous(), found


def _lowest_of(*tensors: Tensor) -> float:
    """The lowest number that all their types hold."""
    return max(float(torch.finfo(x.dtype).min) for x in tensors)
