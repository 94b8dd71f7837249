"""Decides which documents a call of the attention function keeps apart."""

from typing import Any

import torch
from torch import Tensor

from ._documents import KEYWORD, from_offsets, from_position_ids, refuse_if_packed
from ._lazy import origin_of
from ._masks import MaskSource


def documents_of(
    module: torch.nn.Module,
    query: Tensor,
    key: Tensor,
    mask: Tensor | None,
    arguments: dict[str, Any],
) -> tuple[Tensor, Tensor] | None:
    """The ids of the queries' and the keys' documents, [batch, tokens] each, if rows are packed."""
    source: MaskSource | None = origin_of(mask)
    # In continuous batching, the mask keeps the requests apart.
    if "read_index" in arguments or (source and source.lengths):
        return None
    ids, q_offsets = arguments.get(KEYWORD), arguments.get("cu_seq_lens_q")
    if ids is None and q_offsets is None:
        positions = arguments.get("position_ids")
        is_unpadded = mask is None or (source is not None and source.padding is None)
        if not is_unpadded or (source and source.unpacked is positions):
            return None
        if (ids := from_position_ids(positions)) is None:
            if source and not torch.compiler.is_compiling():
                source.unpacked = positions
            return None
    batch, queries, keys = query.shape[0], query.shape[-2], key.shape[-2]
    is_causal = getattr(module, "is_causal", False)
    # An empty static cache has slots after the queries' own keys, which the mask hides.
    start = source.positions.q if source and is_causal else None
    own_keys = keys == queries or (isinstance(start, int) and start == 0)
    if q_offsets is not None:
        # A part of the model that has other tokens, such as a vision tower, may get them too.
        must_fit = own_keys and (is_causal or source is not None)
        ids = from_offsets(q_offsets, batch, queries, must_fit)
        k_offsets = arguments.get("cu_seq_lens_k")
        if ids is not None and k_offsets is not None and k_offsets is not q_offsets:
            key_ids = from_offsets(k_offsets, batch, keys)
            if key_ids is not None:
                return ids, key_ids
    if ids is None or ids.shape[0] not in (1, batch) or ids.shape[1] != queries:
        return None
    if not own_keys:
        if is_causal:
            refuse_if_packed(ids, "its cache has other keys, and no cu_seq_lens_k says whose")
        return None
    ids = ids.expand(batch, -1)
    return ids, torch.cat([ids, ids[:, -1:].expand(-1, keys - queries)], 1)


def chunk_size_of(module: Any) -> int | None:
    config, layer = getattr(module, "config", None), getattr(module, "layer_idx", None)
    size: int | None = getattr(config, "attention_chunk_size", None)
    kinds = getattr(config, "layer_types", None) if size and layer is not None else None
    return size if kinds and kinds[layer] == "chunked_attention" else None
