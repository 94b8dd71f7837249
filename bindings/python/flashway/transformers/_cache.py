"""A Cache for transformers, over a flashway.PagedCache for each layer."""

import functools
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from transformers.cache_utils import Cache, CacheLayerMixin

from .._api import paged_cache
from .._api.paged_cache import CacheType
from ._lazy import LazyTensor, Recipe


class Stored(NamedTuple):
    """A layer's keys (side 0) or values (side 1), with a sequence for each batch row."""

    cache: paged_cache.PagedCache
    sequences: list[int]
    side: int

    def read(self, tokens: int, dtype: torch.dtype) -> Tensor:
        rows = [self.cache.read(sequence)[self.side][:tokens] for sequence in self.sequences]
        return torch.from_numpy(np.stack(rows)).transpose(1, 2).to(dtype)


class _Layer(CacheLayerMixin):
    is_sliding = False
    is_croppable = True

    def __init__(self, **settings: Any) -> None:
        super().__init__()
        self._settings = settings
        self._sequences: list[int] = []
        self._tokens = 0  # Asking the pages for it would cost as much as a short step.

    def lazy_initialization(self, key_states: Tensor, value_states: Tensor) -> None:
        batch, heads, _, dim = key_states.shape
        self.dtype, self.device = key_states.dtype, key_states.device
        self.pages = paged_cache.PagedCache(
            kv_heads=heads, dim=dim, v_dim=value_states.shape[3], **self._settings
        )
        self._sequences = [self.pages.add_sequence() for _ in range(batch)]
        self.is_initialized = True

    def update(self, key_states: Tensor, value_states: Tensor, *_: Any, **__: Any) -> Any:
        if not self._sequences:
            self.lazy_initialization(key_states, value_states)
        self.pages.append(self._sequences, key_states, value_states, layout="bhsd")
        tokens = self._tokens = self._tokens + key_states.shape[2]

        def stored(side: int, new: Tensor) -> Tensor:
            source = Stored(self.pages, self._sequences, side)
            recipe = Recipe(source, functools.partial(source.read, tokens, new.dtype))
            return LazyTensor((*new.shape[:2], tokens, new.shape[3]), new.dtype, recipe)

        return stored(0, key_states), stored(1, value_states)

    def get_seq_length(self) -> int:
        return self._tokens

    def get_mask_sizes(self, query_length: int) -> tuple[int, int]:
        return self.get_seq_length() + query_length, 0

    def get_max_length(self) -> int:
        return -1

    get_max_cache_shape = get_max_length  # Its name in transformers 5.4.

    def crop(self, tokens_to_remove: int) -> None:
        if tokens_to_remove > 0:
            raise ValueError(
                f"flashway: crop was given {tokens_to_remove}; expected minus the tokens to remove"
            )
        removed = min(-int(tokens_to_remove), self._tokens)
        for sequence in self._sequences:
            self.pages.roll_back(sequence, removed)
        self._tokens -= removed

    def batch_select_indices(self, indices: Any) -> None:
        old = self._sequences
        if old:
            self._sequences = [self.pages.fork(x) for x in torch.tensor(old)[indices].tolist()]
        for sequence in old:
            self.pages.release(sequence)
        if not self._sequences:
            self._tokens = 0

    reorder_cache = batch_select_indices

    def batch_repeat_interleave(self, repeats: int) -> None:
        self.batch_select_indices(torch.arange(len(self._sequences)).repeat_interleave(repeats))

    def reset(self) -> None:
        self.batch_select_indices([])


class PagedCache(Cache):
    """For a decoder's `past_key_values`. Beams share their pages, and growing copies nothing.

    Args:
        max_tokens: The most that all batch rows and beams hold together, in pages of 64. Memory is
            committed as it is used.
        keys, values: How they are stored.
    """

    def __init__(
        self, max_tokens: int = 65536, keys: CacheType = "bf16", values: CacheType = "bf16"
    ) -> None:
        super().__init__(
            layer_class_to_replicate=functools.partial(
                _Layer, max_tokens=max_tokens, keys=keys, values=values
            )
        )
