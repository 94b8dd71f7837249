"""A Cache for transformers: the model's default one, with its keys and values in pages."""

import copy
import functools
from typing import Any

import torch
from transformers import GenerationMixin, PreTrainedConfig, PreTrainedModel
from transformers.cache_utils import Cache, DynamicCache, EncoderDecoderCache

from .._api import paged_cache
from .._api.paged_cache import CacheType
from ._cache_layers import PagedHybridLayer, PagedLayer, Storage
from ._private import takes_the_default_cache

# The default layers, by the names of their classes, since older releases lack some.
_OF_KEYS = ("DynamicLayer", "DynamicSlidingWindowLayer")
_HYBRIDS = (
    "LinearAttentionAndFullAttentionLayer",
    "LinearAttentionAndSlidingWindowAttentionLayer",
)
_WITHOUT_KEYS = ("LinearAttentionLayer", "DummyLayer")


class PagedCache(DynamicCache):
    """For any model's `past_key_values`. Beams and copies share their pages.

    It takes its layers from the first model that it is given to.

    Args:
        max_tokens: The most that all batch rows and beams hold together in one layer, in pages of
            64. By default there is no limit.
        keys, values: How they are stored. By default that is in the model's own type.
        config: As for DynamicCache, a decoder's config to take the layers from at once.
    """

    __module__ = "flashway.transformers"  # Pickles hold this name, and those of the attributes.
    layers: list[Any]
    layer_class_to_replicate: Any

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
        self.storage = Storage(max_tokens, keys, values)
        # A bad option is refused now, and not in the middle of a model.
        paged_cache.PagedCache(
            kv_heads=1,
            dim=1,
            max_tokens=min(max_tokens, 64) if type(max_tokens) is int else max_tokens,
            keys="f32" if keys is None else keys,
            values="f32" if values is None else values,
        )
        Cache.__init__(self, layer_class_to_replicate=functools.partial(PagedLayer, self.storage))
        self.knows_its_model = False
        self._was_reset = False
        self._recording: dict[str, Any] | None = None
        _watch_calls_of_models()
        if config is not None:
            self._fit(config, has_encoder=False)

    def __getstate__(self) -> dict[str, Any]:
        replicates = self.layer_class_to_replicate is not None
        return {
            **vars(self),
            "storage": tuple(self.storage),
            "layer_class_to_replicate": replicates,
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        PagedCache.__init__(self, *state["storage"])
        make = self.layer_class_to_replicate if state["layer_class_to_replicate"] else None
        self.__dict__.update(state, storage=self.storage, layer_class_to_replicate=make)

    def __copy__(self) -> "PagedCache":
        return copy.deepcopy(self)

    def activate_past_recording(self, **options: Any) -> None:
        """It also holds for the layers that the first model adds."""
        self._recording = options
        super().activate_past_recording(**options)

    def reset(self) -> None:
        """The next model may be another."""
        super().reset()
        self.knows_its_model, self._was_reset = False, True

    def _fit(self, config: PreTrainedConfig, has_encoder: bool) -> None:
        """Takes the layers that the model's default cache has. Those that were filled stay."""
        if self._was_reset and not any(x.get_seq_length() for x in self._paged_layers()):
            self.layers = []
            self.layer_class_to_replicate = functools.partial(PagedLayer, self.storage)
        self._was_reset = False
        layers = [self._paged(layer) for layer in DynamicCache(config=config).layers]
        if has_encoder:
            own = PagedCache(*self.storage)
            own.layers, self.layers = self.layers, []
            own._fit(config, has_encoder=False)
            self.__class__ = PagedEncoderDecoderCache
            EncoderDecoderCache.__init__(self, own, PagedCache(*self.storage))
        elif layers:
            for filled, wanted in zip(self.layers, layers, strict=False):
                if type(wanted) is not PagedLayer:
                    raise ValueError(
                        f"flashway: this PagedCache was filled by hand, but {config.model_type} "
                        f"needs a {type(wanted).__name__} in it; let the model fill it"
                    )
                filled.sliding_window, filled.is_sliding = wanted.sliding_window, wanted.is_sliding
            self.layers += layers[len(self.layers) :]
            self.layer_class_to_replicate = None
            if type(self.layers[0]) is PagedLayer:
                self.layers[0].is_first = True
        self.knows_its_model = True
        if self._recording is not None:
            self.activate_past_recording(**self._recording)

    def _paged_layers(self) -> list[PagedLayer]:
        return [layer for layer in self.layers if isinstance(layer, PagedLayer)]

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


class EncoderDecoderCacheWithPages(EncoderDecoderCache):
    """An EncoderDecoderCache whose cross-attention part is a PagedCache, and keeps its options."""

    __module__ = "flashway.transformers"

    def __setattr__(self, name: str, value: Any) -> None:
        # T5Gemma replaces this part by a new one of its class, which would lack the options.
        replaced = vars(self).get(name)
        if (
            name == "cross_attention_cache"
            and type(replaced) is type(value) is PagedCache
            and value.storage == Storage()
            and not value.get_seq_length()
        ):
            value = PagedCache(*replaced.storage)
        super().__setattr__(name, value)


class PagedEncoderDecoderCache(EncoderDecoderCacheWithPages, PagedCache):
    """What a PagedCache becomes in a model with cross-attention, which asks for its class."""

    __module__ = "flashway.transformers"


@functools.cache
def _watch_calls_of_models() -> None:
    """transformers tells a cache nothing of its model, so the model's call has to."""
    generate = GenerationMixin.generate

    def fit_caches(model: PreTrainedModel, args: Any, kwargs: dict[str, Any]) -> None:
        for given in (*args, *kwargs.values()):
            if type(given) is EncoderDecoderCache and _has_options(given.cross_attention_cache):
                given.__class__ = EncoderDecoderCacheWithPages
            if isinstance(given, Cache) and _is_new(given):
                _fit_to(model, given, kwargs.get("encoder_hidden_states") is not None)

    def fit_and_call(model: PreTrainedModel, *args: Any, **kwargs: Any) -> Any:
        fit_caches(model, args, kwargs)
        return super(PreTrainedModel, model).__call__(*args, **kwargs)

    @functools.wraps(generate)
    def fit_and_generate(model: PreTrainedModel, *args: Any, **kwargs: Any) -> Any:
        fit_caches(model, args, kwargs)
        return generate(model, *args, **kwargs)

    PreTrainedModel.__call__ = fit_and_call
    GenerationMixin.generate = fit_and_generate


def _has_options(cache: Cache) -> bool:
    return isinstance(cache, PagedCache) and cache.storage != Storage()


def _is_new(cache: Cache) -> bool:
    if isinstance(cache, EncoderDecoderCache):
        return _is_new(cache.self_attention_cache)
    return isinstance(cache, PagedCache) and not cache.knows_its_model


@torch.compiler.disable
def _fit_to(model: PreTrainedModel, cache: Any, has_encoder_states: bool) -> None:
    if not takes_the_default_cache(model):
        raise ValueError(
            f"flashway: {type(model).__name__} needs a cache of its own class, and no PagedCache"
        )
    if isinstance(cache, EncoderDecoderCache):
        cache.self_attention_cache._fit(model.config, has_encoder=False)
    else:
        cache._fit(model.config, model.config.is_encoder_decoder or has_encoder_states)
