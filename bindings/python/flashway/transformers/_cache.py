"""A Cache for transformers: the model's default one, with its keys and values in pages."""

import copy
import sys
from collections.abc import Iterator
from typing import Any

import torch
from transformers import PreTrainedConfig, PreTrainedModel, cache_utils
from transformers.cache_utils import DynamicCache, EncoderDecoderCache

from .._api import paged_cache
from .._api.paged_cache import CacheType
from .._core.native import CacheFull
from ._cache_layers import PagedHybridLayer, PagedLayer, Storage
from ._private import cache_replaced_by, takes_the_default_cache
from ._steps import Guarded

# The default layers, by the names of their classes, since older releases lack some.
_OF_KEYS = ("DynamicLayer", "DynamicSlidingWindowLayer")
_HYBRIDS = (
    "LinearAttentionAndFullAttentionLayer",
    "LinearAttentionAndSlidingWindowAttentionLayer",
)
_WITHOUT_KEYS = ("LinearAttentionLayer", "DummyLayer")
# Pickles hold transformers' layers by name, as `weights_only=True` would refuse their classes.
_UNPAGED = (*_WITHOUT_KEYS, "DynamicCompressedLayer", "DynamicSlidingWindowCompressedLayer")
_BY_NAME = {name: kind for name, kind in vars(cache_utils).items() if name in _UNPAGED}
_UNSAVED = ("_layers", "_calls", "_is_announced")


class PagedCache(Guarded):
    """For any model's `cache` or `past_key_values`. Beams and copies share their pages.

    It takes its layers from the first model that it is given to. After an exception that may have
    left it with half a step, it refuses to go on until `reset()`.

    Args:
        max_tokens: The most that all batch rows and beams hold together in one layer, in pages of
            64. By default there is no limit.
        keys, values: How they are stored. By default that is in the model's own type.
        config: As for DynamicCache, a decoder's config to take the layers from at once.
    """

    __module__ = "flashway.transformers"  # Pickles hold this name, and those of the attributes.

    def __init__(
        self,
        max_tokens: int | None = None,
        keys: CacheType | None = None,
        values: CacheType | None = None,
        *,
        config: PreTrainedConfig | None = None,
        offloading: bool = False,
    ) -> None:
        if offloading:
            raise ValueError("flashway: a PagedCache lies on the CPU, and so has no offloading")
        replaced = cache_replaced_by(sys._getframe(1))
        self.storage: Storage = getattr(replaced, "storage", Storage(max_tokens, keys, values))
        # A bad option is refused now, and not in the middle of a model.
        paged_cache.PagedCache(kv_heads=1, dim=1, **self.storage._asdict())
        self._recording: dict[str, Any] | None = None
        Guarded.__init__(self)
        if config is not None:
            self._take_layers(config)

    def _class_for_isinstance(self) -> type:
        """A model's first question to a new cache may be whether it is an EncoderDecoderCache."""
        kind, caller = type(self), None if self.knows_its_model else sys._getframe(1)
        if caller and issubclass(type(caller.f_locals.get("self")), PreTrainedModel):
            self._follow_calls()
        # isinstance ignores an answer that is the object's type by then, so this gives its base.
        return kind if type(self) is kind else EncoderDecoderCache

    __class__: Any = property(_class_for_isinstance, vars(object)["__class__"].__set__)

    def __getstate__(self) -> dict[str, Any]:
        layers = [_taken_apart(x) if type(x).__name__ in _BY_NAME else x for x in self.layers]
        state = {x: y for x, y in vars(self).items() if x not in _UNSAVED}
        return state | {"layers": layers, "storage": tuple(self.storage)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        PagedCache.__init__(self, *state.pop("storage"))
        self.layers = [_rebuilt(*x) if isinstance(x, tuple) else x for x in state.pop("layers")]
        self.__dict__.update(state, layer_class_to_replicate=None)
        # Pickles of version 0.2 have this mark on a layer.
        self.has_half_a_step |= any([vars(x).pop("_has_missed_tokens", False) for x in self.layers])

    def __copy__(self) -> "PagedCache":
        return copy.deepcopy(self)

    def __iter__(self) -> Iterator[tuple[Any, Any, Any]]:
        for layer in self._usable_layers():
            window = getattr(layer, "sliding_window", None)
            yield layer.keys, layer.values, None if window is None else torch.tensor(window)

    def update(
        self, key_states: Any, value_states: Any, layer_idx: int, *args: Any, **kwargs: Any
    ) -> Any:
        """A caller that is no model of transformers is only seen here."""
        layers = self._usable_layers()
        try:
            while len(layers) <= layer_idx:
                layers.append(PagedLayer(self.storage))
            return layers[layer_idx].update(key_states, value_states, *args, **kwargs)
        except BaseException as error:
            is_refusal = isinstance(error, CacheFull | TypeError | ValueError)
            self.has_half_a_step = layer_idx > 0 or not is_refusal
            raise

    def crop(self, tokens_to_remove: int) -> None:
        self.as_one_step(super().crop, tokens_to_remove)

    def reorder_cache(self, beam_idx: Any) -> None:
        self.as_one_step(super().reorder_cache, beam_idx)

    def batch_repeat_interleave(self, repeats: int) -> None:
        self.as_one_step(super().batch_repeat_interleave, repeats)

    def batch_select_indices(self, indices: Any) -> None:
        self.as_one_step(super().batch_select_indices, indices)

    def activate_past_recording(self, **options: Any) -> None:
        """It also holds for the layers that the first model adds."""
        self._recording = options
        super().activate_past_recording(**options)

    def reset(self) -> None:
        """The next model may be another."""
        layers, self.has_half_a_step = self.layers, True
        for layer in layers:
            layer.reset()
        self.knows_its_model = self.has_half_a_step = False

    @torch.compiler.disable
    def fit_to(self, model: PreTrainedModel, needs_two_parts: bool) -> None:
        if not takes_the_default_cache(model):
            name = type(model).__name__
            raise ValueError(f"flashway: {name} needs a cache of its own class, and no PagedCache")
        self._take_layers(model.config)
        if needs_two_parts:
            own, cross = PagedCache(*self.storage), PagedCache(*self.storage)
            own.__dict__.update(vars(self), _calls={})
            self.__class__ = PagedEncoderDecoderCache
            EncoderDecoderCache.__init__(self, own, cross)

    def _take_layers(self, config: PreTrainedConfig) -> None:
        """Takes the layers that the model's default cache has. Those that were filled stay."""
        layers = [self._paged(layer) for layer in DynamicCache(config=config).layers]
        if not any(hasattr(x, "get_seq_length") and x.get_seq_length() for x in self._layers):
            self._layers.clear()
        for filled, wanted in zip(self._layers, layers, strict=False):
            if type(wanted) is not PagedLayer:
                raise ValueError(
                    f"flashway: this PagedCache was filled by hand, but {config.model_type} "
                    f"needs a {type(wanted).__name__} in it; let the model fill it"
                )
            filled.sliding_window, filled.is_sliding = wanted.sliding_window, wanted.is_sliding
        self._layers += layers[len(self._layers) :]
        self.knows_its_model = True
        if self._recording is not None:
            self.activate_past_recording(**self._recording)

    def _paged(self, default: Any) -> Any:
        kind, window = type(default).__name__, getattr(default, "sliding_window", None)
        if kind in _OF_KEYS:
            return PagedLayer(self.storage, window)
        if kind in _HYBRIDS:
            return PagedHybridLayer(self.storage, window, default.number_of_states)
        if kind not in _WITHOUT_KEYS and self.storage != Storage():
            raise ValueError(
                f"flashway: this model caches in a {kind}, which has no pages; "
                "leave max_tokens, keys and values out of its PagedCache"
            )
        return default


class PagedEncoderDecoderCache(EncoderDecoderCache, PagedCache):
    """What a PagedCache becomes in a model with cross-attention, which asks for its class."""

    __module__ = "flashway.transformers"


def _taken_apart(layer: Any) -> tuple[str, dict[str, Any]]:
    attributes = {x: dict(y) if isinstance(y, dict) else y for x, y in vars(layer).items()}
    return type(layer).__name__, attributes


def _rebuilt(name: str, attributes: dict[str, Any]) -> Any:
    layer = _BY_NAME[name](**attributes)
    for key, value in attributes.items():  # The union gives a defaultdict its class again.
        setattr(layer, key, getattr(layer, key, {}) | value if isinstance(value, dict) else value)
    return layer
