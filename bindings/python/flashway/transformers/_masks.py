"""Reads the masks of transformers, which are closures, as flashway's own."""

import functools
import inspect
import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from transformers import masking_utils

from .._core.arguments import Positions
from .._core.masks import Causal, Full, Mask, Segments, Window
from ._lazy import LazyTensor, Recipe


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
    """For AttentionMaskInterface: eager attention's mask, whose source is a Mask and Positions."""

    def eager_mask(q_offset: int | Tensor, **changes: Any) -> Any:
        arguments = (
            batch_size,
            q_length,
            kv_length,
            q_offset,
            kv_offset,
            mask_function,
            attention_mask,
        )
        return masking_utils.eager_mask(*arguments, **{**options, **changes})

    # Compiled code needs plain tensors. generate() may compile its steps, whose masks are small.
    if q_length == 1 or torch.compiler.is_compiling() or torch.jit.is_tracing():
        return eager_mask(q_offset)
    q_offset = int(q_offset)  # A static cache goes on to change its tensor.
    queries = torch.arange(q_offset, q_offset + q_length).expand(batch_size, -1)
    keys = torch.arange(kv_offset, kv_offset + kv_length).expand(batch_size, -1)
    mask = _translate(mask_function, queries, keys)
    if mask is None:
        return eager_mask(q_offset)
    padding = masking_utils.prepare_padding_mask(attention_mask, kv_length, kv_offset)
    if padding is not None and not (padding := padding[:, kv_offset : kv_offset + kv_length]).all():
        mask &= padding[:, None, None, :]
    if isinstance(mask, Full) and options.get("allow_is_bidirectional_skip"):
        return None
    make_dense = functools.partial(eager_mask, q_offset, allow_is_bidirectional_skip=False)
    recipe = Recipe((mask, Positions.offset(q_offset, int(kv_offset))), make_dense)
    return LazyTensor(
        (batch_size, 1, q_length, kv_length), options.get("dtype", torch.float32), recipe
    )


def _maker_of(function: Any) -> str:
    """The name of the function in masking_utils that is, or that made, this one."""
    if getattr(function, "__module__", None) != masking_utils.__name__:
        return ""
    return str(function.__qualname__.partition(".")[0])


def _translate(
    function: Any, queries: Tensor, keys: Tensor, in_documents: bool = False
) -> Mask | None:
    """None for a function that is not known. `queries` and `keys` are the indices that it gets."""
    maker = _maker_of(function)
    held = inspect.getclosurevars(function).nonlocals if maker else {}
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
            return Segments((queries - start) // size, (keys - start) // size, "none")
        case "packed_sequence_mask_function":
            ids = held["packed_sequence_mask"]
            return Segments(ids.gather(1, queries), ids.gather(1, keys), "none")
        case "blockwise_overlay" if held["block_sequence_ids"].shape[0] == queries.shape[0]:
            ids = held["block_sequence_ids"]
            return Segments(ids.gather(1, queries), ids.gather(1, keys))
        # Within a document, its own positions are as far apart as the indices are.
        case "remap_positions_for_packed_sequence" if in_documents:
            positions = held["position_ids"]
            return _translate(
                held["mask_function"], positions.gather(1, queries), positions.gather(1, keys)
            )
        case "and_masks" | "or_masks":
            functions = held["mask_functions"]
            if maker == "and_masks" and "packed_sequence_mask_function" in map(
                _maker_of, functions
            ):
                in_documents = True
            parts = [_translate(part, queries, keys, in_documents) for part in functions]
            if parts and all(part is not None for part in parts):
                return functools.reduce(
                    operator.and_ if maker == "and_masks" else operator.or_, parts
                )
    return None
