"""Runs the kernels on a layer's keys and values."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from .._api.attention import plan_attention, weights
from .._core.arguments import Positions
from .._core.masks import Segments, Window
from .._core.plans import planned
from ..torch._private import needs_gradients, settings
from ._cache_layers import Stored
from ._lazy import plain, source_of

# Added to a number below this, any logit is lost to rounding. float16 has no such number.
_ABSORBS_LOGITS = -1e30


class Keys:
    """Keys and values, which are attended to in the pages of a cache if they still lie there."""

    def __init__(
        self, query: Tensor, key: Tensor, value: Tensor, positions: Any, options: dict[str, Any]
    ) -> None:
        """`positions` is None if nothing depends on them."""
        self.key, self.value, self.options = key, value, options
        self.stored = _in_pages(query, key, value, positions)
        if self.stored is None:
            self.key, self.value = plain(key), plain(value)
            self.options = {**options, "positions": positions or "top_left"}

    def attend(self, query: Tensor, mask: Any, bias: Any, return_lse: bool) -> Any:
        if not self.stored:
            call = query, self.key, self.value, mask, return_lse, {"bias": bias, **self.options}
            return planned(settings(), plan_attention, *call)
        cache, sequences = self.stored.cache, self.stored.sequences
        mask, bias = _past_earlier_tokens(self.stored, mask, bias)
        options = {"bias": bias, "return_lse": return_lse, **self.options}
        found = cache.attend(sequences, query, mask, **options)
        return found if return_lse else (found, None)

    def weights(self, query: Tensor, lse: Tensor, mask: Any, bias: Any) -> Any:
        if self.stored:
            cache, sequences = self.stored.cache, self.stored.sequences
            mask, bias = _past_earlier_tokens(self.stored, mask, bias)
            found = cache.weights(sequences, query, lse, mask, bias=bias, **self.options)
            return found[..., self.stored.earlier :]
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


def _in_pages(query: Tensor, key: Tensor, value: Tensor, positions: Any) -> Stored | None:
    """The pages serve queries that are their last tokens, or may be taken for those."""
    keys, values = source_of(key), source_of(value)
    if not keys or keys[1] != 0 or values != (keys[0], 1) or keys[0].was_read:
        return None
    stored: Stored = keys[0]
    queries = query.shape[2]
    if queries > stored.tokens or needs_gradients(query):
        return None
    if positions is None:
        return stored if queries == 1 or not stored.earlier else None
    if positions == "top_left":
        positions = Positions.top_left()
    are_last = positions.q - positions.kv == stored.tokens - queries
    return stored if are_last and not stored.earlier else None


def _past_earlier_tokens(stored: Stored, mask: Any, bias: Any) -> tuple[Any, Any]:
    """For one query, behind whose window the first page still holds some tokens."""
    if not stored.earlier:
        return mask, bias

    def padded(pairs: Tensor) -> Tensor:
        return pairs if pairs.shape[-1] < stored.tokens else pad(pairs, (stored.earlier, 0))

    window = Window(left=stored.tokens - 1)
    return window if mask is None else window & padded(mask), None if bias is None else padded(bias)
