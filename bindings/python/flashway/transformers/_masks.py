"""Reads the masks of transformers, which are closures, as flashway's own."""

import functools
import operator
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from transformers import masking_utils

from .._core.arguments import Lengths, Positions
from .._core.masks import Causal, DenseMask, Full, Mask, Segments, Window
from ._default import defaults_to_eager
from ._lazy import LazyTensor, Recipe, TracedTensor
from ._modes import follows_closures, is_asked_for_weights, values_are_hidden

# One tensor for the queries and one for the keys, each [batch, tokens].
_Pair = tuple[Tensor, ...]


@dataclass
class MaskSource:
    """What a lazy mask stands for."""

    mask: Mask
    positions: Positions
    lengths: Lengths | None = None
    """In continuous batching, these keep the requests apart."""
    padding: Tensor | None = None
    """False for the keys that are padding, [batch, 1, 1, keys]. None if there are none."""
    within: Any = None
    """Gives the mask for a pair of positions within documents, by which chunks are counted."""
    wants_weights: bool = False
    """Kept here so that a checkpointed layer still knows it when it runs again."""
    unpacked: Tensor | None = None
    """`position_ids` in which one layer has found no documents, so that the next need not look."""


def make_mask(
    batch_size: int,
    q_length: int,
    kv_length: int,
    q_offset: int | Tensor = 0,
    kv_offset: int = 0,
    mask_function: Callable[..., Any] = masking_utils.causal_mask_function,
    attention_mask: Tensor | None = None,
    **options: Any,
) -> Tensor | None:
    """For AttentionMaskInterface: the mask of the model's default attention, but made lazily."""
    is_additive = defaults_to_eager(type(options.get("config")))
    make_dense = masking_utils.eager_mask if is_additive else masking_utils.sdpa_mask
    sizes, rest = (batch_size, q_length, kv_length), (kv_offset, mask_function, attention_mask)
    if q_length == 1:  # A step of decoding has a small mask, or none.
        return make_dense(*sizes, q_offset, *rest, **options)
    # A model leaves causality to the attention function only if that is called "sdpa".
    options["allow_is_causal_skip"] = False
    probe = torch.empty(0, device=options.get("device", "cpu"))
    is_traced = values_are_hidden(probe)
    if not probe.is_cpu or (is_traced and not follows_closures()):
        return make_dense(*sizes, q_offset, *rest, **options)
    if isinstance(q_offset, Tensor):  # A static cache goes on to change its tensor.
        q_offset = q_offset.clone().squeeze() if is_traced else int(q_offset)
    indices = (
        (torch.arange(q_length) + q_offset).expand(batch_size, -1),
        torch.arange(kv_offset, kv_offset + kv_length).expand(batch_size, -1),
    )
    padding = masking_utils.prepare_padding_mask(attention_mask, kv_length, kv_offset)
    if padding is not None:
        padding = padding[:, None, None, kv_offset : kv_offset + kv_length]
        padding = padding if is_traced or not padding.all() else None

    def within(*positions: Tensor) -> Mask | None:
        mask = _translate(mask_function, indices, positions)
        return mask if mask is None or padding is None else mask & DenseMask(padding)

    def make() -> Tensor:
        dense: Tensor = make_dense(*sizes, q_offset, *rest, **options)
        return dense.clone(memory_format=torch.contiguous_format)

    if (mask := within(*indices)) is None:
        return make_dense(*sizes, q_offset, *rest, **options)
    if options.pop("allow_is_bidirectional_skip", False) and isinstance(mask, Full):
        return None
    positions = Positions.offset(q_offset, kv_offset)
    source = MaskSource(mask, positions, None, padding, within, is_asked_for_weights())
    return (TracedTensor.of if is_traced else LazyTensor)(
        (batch_size, 1, q_length, kv_length),
        options.get("dtype", torch.float32) if is_additive else torch.bool,
        Recipe(source, make),
    )


def _maker_of(function: Any) -> str:
    """The name of the function in masking_utils that is, or that made, this one."""
    if getattr(function, "__module__", None) != masking_utils.__name__:
        return ""
    return str(function.__qualname__.partition(".")[0])


def _translate(
    function: Any, indices: _Pair, positions: _Pair, in_documents: bool = False
) -> Mask | None:
    """None for a function that is not known.

    `indices` count the queries and the keys along their rows, and `positions` within documents.
    """
    queries, keys = indices
    if not (maker := _maker_of(function)):
        return None
    cells = zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)
    held = {name: cell.cell_contents for name, cell in cells}
    match maker:
        case "causal_mask_function":
            return Causal()
        case "bidirectional_mask_function":
            return Full()
        case "sliding_window_overlay" if held["sliding_window"] >= 1:
            return Window(left=held["sliding_window"] - 1)
        case "sliding_window_bidirectional_overlay":
            return Window(held["sliding_window"], held["sliding_window"])
        case "chunked_overlay":
            start, size = held["left_padding"][:, None], held["chunk_size"]
            return Segments((positions[0] - start) // size, (positions[1] - start) // size, "none")
        case "packed_sequence_mask_function":
            ids = held["packed_sequence_mask"]
            return Segments(ids.gather(1, queries), ids.gather(1, keys), "none")
        case "blockwise_overlay" if held["block_sequence_ids"].shape[0] == queries.shape[0]:
            ids = held["block_sequence_ids"]
            return Segments(ids.gather(1, queries), ids.gather(1, keys))
        # Within a document, its own positions are as far apart as the indices are.
        case "remap_positions_for_packed_sequence" if in_documents:
            ids = held["position_ids"]
            positions = ids.gather(1, queries), ids.gather(1, keys)
            return _translate(held["mask_function"], positions, positions)
        case "and_masks" | "or_masks":
            functions = held["mask_functions"]
            if maker == "and_masks" and "packed_sequence_mask_function" in map(
                _maker_of, functions
            ):
                in_documents = True
            parts = [_translate(part, indices, positions, in_documents) for part in functions]
            if parts and all(part is not None for part in parts):
                return functools.reduce(
                    operator.and_ if maker == "and_masks" else operator.or_, parts
                )
    return None
