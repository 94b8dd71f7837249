"""Runs the kernels on a layer's keys and values."""

from typing import Any

import torch
from torch import Tensor

from .._api.attention import weights
from .._core.masks import Segments
from .._core.serialise import serialise
from ..torch import _direct
from ..torch import _frontend as torch_frontend
from ._lazy import plain, source_of
from ._modes import needs_gradients

# Added to a number below this, any logit is lost to rounding. float16 has no such number.
_ABSORBS_LOGITS = -1e30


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
        tensors, scale = (query, self.key, self.value), self.options["scale"]
        # Most calls of a model are such, which have a shorter way to the kernels.
        is_simple = bias is None and not return_lse and self._has_only_a_scale()
        if self.stored:
            cache, sequences, _ = self.stored
            if is_simple:
                return cache.attend(sequences, query, mask, layout="bhsd", scale=scale), None
            return cache.attend(sequences, query, mask, bias=bias, return_lse=True, **self.options)
        if is_simple:
            out = _direct.attention(*tensors, mask, "bhsd", scale, None, self.options["positions"])
            if out is not None:
                return out, None
        call = serialise(torch_frontend, *tensors, mask, bias=bias, **self.options)
        return torch_frontend.attend(call, return_lse)

    def _has_only_a_scale(self) -> bool:
        options = self.options
        return options["soft_cap"] is None and options["sinks"] is None and not options["dropout"]

    def weights(self, query: Tensor, lse: Tensor, mask: Any, bias: Any) -> Any:
        if self.stored:
            cache, sequences, _ = self.stored
            return cache.weights(sequences, query, lse, mask, bias=bias, **self.options)
        return weights(query, self.key, lse, mask, bias=bias, **self.options)

    def attend_to_all(self, query: Tensor, rows: Tensor, bias: Tensor | None, lowest: float) -> Any:
        """Attends with `lowest` added to every logit. Only `rows` are computed; others are 0."""
        added = torch.full((), lowest, dtype=torch.float32)
        has_gradients = needs_gradients(query, self.key, self.value, bias)
        if lowest < _ABSORBS_LOGITS and self.options["dropout"] == 0 and not has_gradients:
            # Every row is the mean of the values, so one query stands for them all.
            return self.attend(query[:, :, :1], None, added, False)[0] * rows[:, None, :, None]
        mask = Segments(rows.int(), rows.new_ones(self.key.shape[2]).int(), "zero")
        return self.attend(query, mask, added if bias is None else bias.float() + added, False)[0]
