"""Runs the kernels on a layer's keys and values."""

from typing import Any

import torch
from torch import Tensor

from .._api.attention import weights
from .._core.masks import Segments
from .._core.serialise import serialise
from ..torch import _frontend as torch_frontend
from ._lazy import plain, source_of
from ._modes import needs_gradients


class Keys:
    """Keys and values, which are attended to in the pages of a cache if they still lie there."""

    def __init__(self, key: Tensor, value: Tensor, positions: Any, options: dict[str, Any]) -> None:
        self.key, self.value, self.options = key, value, options
        keys, values = source_of(key), source_of(value)
        if keys and values and keys.cache is values.cache and (keys.side, values.side) == (0, 1):
            self.stored = keys
        else:
            self.stored = None
            self.key, self.value = plain(key), plain(value)
            self.options = {**options, "positions": positions}

    def attend(self, query: Tensor, mask: Any, bias: Any, return_lse: bool) -> Any:
        if self.stored:
            cache, sequences, _ = self.stored
            return cache.attend(sequences, query, mask, bias=bias, return_lse=True, **self.options)
        tensors = (query, self.key, self.value)
        call = serialise(torch_frontend, *tensors, mask, bias=bias, **self.options)
        return torch_frontend.attend(call, return_lse)

    def weights(self, query: Tensor, lse: Tensor, mask: Any, bias: Any) -> Any:
        if self.stored:
            cache, sequences, _ = self.stored
            return cache.weights(sequences, query, lse, mask, bias=bias, **self.options)
        return weights(query, self.key, lse, mask, bias=bias, **self.options)

    def attend_evenly(self, query: Tensor, empty: Tensor, bias: Tensor | None) -> Any:
        """The `empty` rows with the lowest number added to every logit. The others are 0."""
        lowest = torch.full((), torch.finfo(torch.float32).min)
        if self.options["dropout"] == 0 and not needs_gradients(query, self.key, self.value, bias):
            # All those rows are the mean of the values, so one query stands for them.
            return self.attend(query[:, :, :1], None, lowest, False)[0] * empty[:, None, :, None]
        all_keys = empty.new_ones(self.key.shape[2])
        mask = Segments(empty.int(), all_keys.int(), "zero")
        return self.attend(query, mask, lowest if bias is None else bias.float() + lowest, False)[0]
