"""Runs a model on each packed document alone, which keeps them apart whatever its layers do."""

import itertools
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad
from transformers.cache_utils import Cache

from ._documents import KEYWORD
from ._lazy import plain

_MARKS = (KEYWORD, "seq_idx", "cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k")
# These may have the shape of the tokens, but no document's result follows from its part of them.
_OF_THE_BATCH = ("labels", "encoder_hidden_states")


class InseparableError(Exception):
    """Names an argument or a result that has no part for each document."""


class _Document(NamedTuple):
    row: int
    tokens: slice

    @property
    def length(self) -> int:
        return int(self.tokens.stop - self.tokens.start)


def one_by_one(forward: Callable[..., Any], given: dict[str, Any], ids: Tensor) -> Any:
    """The results of `forward` for each document, laid out as one call would give them."""
    documents = []
    for row, along in enumerate(ids):
        bounds = [0, *along.bincount().cumsum(0).tolist()]
        documents += [_Document(row, slice(*pair)) for pair in itertools.pairwise(bounds)]
    arguments = {name: value for name, value in given.items() if name not in _MARKS}
    calls = [
        {name: _part_of(name, value, x, ids.shape) for name, value in arguments.items()}
        for x in documents
    ]
    return _joined("output", [forward(**call) for call in calls], documents, ids.shape)


def _part_of(name: str, value: Any, document: _Document, shape: torch.Size) -> Any:
    if isinstance(value, Cache) or (name in _OF_THE_BATCH and value is not None):
        raise InseparableError(f"its argument {name}")
    if isinstance(value, dict):
        return {key: _part_of(name, x, document, shape) for key, x in value.items()}
    if type(value) in (list, tuple):
        return type(value)(_part_of(name, x, document, shape) for x in value)
    if not isinstance(value, Tensor) or value.ndim == 0:
        return value
    (batch, length), tokens = shape, document.tokens
    axis = int(name == "position_ids" and value.ndim == 3)  # Such positions have several parts.
    if value.ndim > axis + 1 and value.shape[axis] in (1, batch):
        row = plain(value).narrow(axis, min(document.row, value.shape[axis] - 1), 1)
        if name == "attention_mask" and value.ndim > 2:
            if value.shape[-2:] == (length, length):
                return row[..., tokens, tokens]
        elif value.shape[axis + 1] == length:
            return row.narrow(axis + 1, tokens.start, document.length).contiguous()
    raise InseparableError(f"its argument {name}")


def _joined(name: str, results: list[Any], documents: list[_Document], shape: torch.Size) -> Any:
    first = results[0]
    if first is None or isinstance(first, Cache):
        return None
    if isinstance(first, Mapping):
        fields = {key: _joined(key, [x[key] for x in results], documents, shape) for key in first}
        return type(first)(**fields)
    if isinstance(first, list | tuple):
        layers = zip(*results, strict=True)
        return type(first)(_joined(name, list(x), documents, shape) for x in layers)
    if not isinstance(first, Tensor):
        raise InseparableError(f"its result {name}")
    pairs = list(zip(results, documents, strict=True))

    def has_tokens_along(axis: int) -> bool:
        return all(x.ndim > axis and x.shape[axis] == y.length for x, y in pairs)

    if name == "pooler_output":  # A row has one, from its first token.
        return torch.cat([x for x, y in pairs if y.tokens.start == 0])
    is_of_pairs = name.endswith("attentions") or not has_tokens_along(1)
    if is_of_pairs and first.ndim == 4 and has_tokens_along(2) and has_tokens_along(3):
        wide = [pad(x[0], (y.tokens.start, shape[1] - y.tokens.stop)) for x, y in pairs]
        return torch.cat(wide, 1).unflatten(1, shape).transpose(0, 1)
    if has_tokens_along(1) and all(len(x) == 1 for x in results):
        return torch.cat(results, 1)[0].unflatten(0, shape)
    if has_tokens_along(0) and first.ndim == 2:  # As a router's logits, which have no batch axis.
        return torch.cat(results)
    raise InseparableError(f"its result {name}")
