"""A Cache for transformers: the model's default one, with its keys and values in pages."""

import copy
import functools
import inspect
from collections.abc import Callable, Iterator
from typing import Any

import torch
from transformers import GenerationMixin, PreTrainedConfig, PreTrainedModel
from transformers.cache_utils import Cache, DynamicCache, EncoderDecoderCache

from .._api import paged_cache
from .._api.paged_cache import CacheType
from .._core.native import CacheFull
from ._cache_layers import PagedHybridLayer, PagedLayer, Storage
from ._private import takes_the_default_cache
from ._steps import Guarded, as_one_step, in_one_step, mark, parts_of, refuse_half_a_step

# The default layers, by the names of their classes, since older releases lack some.
_OF_KEYS = ("DynamicLayer", "DynamicSlidingWindowLayer")
_HYBRIDS = (
    "LinearAttentionAndFullAttentionLayer",
    "LinearAttentionAndSlidingWindowAttentionLayer",
)
_WITHOUT_KEYS = ("LinearAttentionLayer", "DummyLayer")


class PagedCache(DynamicCache, Guarded):
    """For any model's `past_key_values`. Beams and copies share their pages.

    It takes its layers from the first model that it is given to. After an exception that may have
    left it with half a step, it refuses to go on until `reset()`.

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
        # Pickles of version 0.2 have this mark on a layer.
        self.has_half_a_step |= any([vars(x).pop("_has_missed_tokens", False) for x in self.layers])

    def __copy__(self) -> "PagedCache":
        return copy.deepcopy(self)

    def __iter__(self) -> Iterator[tuple[Any, Any, Any]]:
        refuse_half_a_step(self)
        for layer in self.layers:
            window = getattr(layer, "sliding_window", None)
            yield layer.keys, layer.values, None if window is None else torch.tensor(window)

    def update(
        self, key_states: Any, value_states: Any, layer_idx: int, *args: Any, **kwargs: Any
    ) -> Any:
        """A caller that is no model of transformers is only seen here."""
        refuse_half_a_step(self)
        try:
            return super().update(key_states, value_states, layer_idx, *args, **kwargs)
        except BaseException as error:
            is_refusal = isinstance(error, CacheFull | TypeError | ValueError)
            self.has_half_a_step = layer_idx > 0 or not is_refusal
            raise

    crop = in_one_step(DynamicCache.crop)
    reorder_cache = in_one_step(DynamicCache.reorder_cache)
    batch_repeat_interleave = in_one_step(DynamicCache.batch_repeat_interleave)
    batch_select_indices = in_one_step(DynamicCache.batch_select_indices)

    def activate_past_recording(self, **options: Any) -> None:
        """It also holds for the layers that the first model adds."""
        self._recording = options
        super().activate_past_recording(**options)

    def reset(self) -> None:
        """The next model may be another."""
        self.has_half_a_step = True
        super().reset()
        self.knows_its_model, self._was_reset, self.has_half_a_step = False, True, False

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
    """An EncoderDecoderCache with a PagedCache in it. Its two parts change in one step."""

    __module__ = "flashway.transformers"

    reorder_cache = in_one_step(EncoderDecoderCache.reorder_cache)
    batch_repeat_interleave = in_one_step(EncoderDecoderCache.batch_repeat_interleave)
    batch_select_indices = in_one_step(EncoderDecoderCache.batch_select_indices)

    def reset(self) -> None:
        try:
            super().reset()
        except BaseException:
            mark(self, True)
            raise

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
    """transformers tells a cache nothing of its model or of a failure, so the call has to."""
    define = vars(PreTrainedModel)["__init_subclass__"].__func__

    def call(model: PreTrainedModel, *args: Any, **kwargs: Any) -> Any:
        return super(PreTrainedModel, model).__call__(*args, **kwargs)

    def define_and_watch(kind: type, /, **options: Any) -> None:
        define(kind, **options)
        _watch_methods(kind)

    PreTrainedModel.__call__ = _watched(call)
    PreTrainedModel.__init_subclass__ = classmethod(define_and_watch)
    for kind in {GenerationMixin, *_descendants_of(GenerationMixin, PreTrainedModel)}:
        _watch_methods(kind)


def _descendants_of(*kinds: type) -> list[type]:
    children = [child for kind in kinds for child in kind.__subclasses__()]
    return children + _descendants_of(*children) if children else []


def _watch_methods(kind: type) -> None:
    for name in ("forward", "generate"):
        if inspect.isfunction(method := vars(kind).get(name)):
            setattr(kind, name, _watched(method))


def _watched(method: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(method)
    def watched(self: PreTrainedModel, *args: Any, **kwargs: Any) -> Any:
        caches = [x for x in (*args, *kwargs.values()) if isinstance(x, Cache) and _has_pages(x)]
        if not caches:
            return method(self, *args, **kwargs)
        step = functools.partial(method, self, *args, **kwargs)
        for cache in caches:
            if type(cache) is EncoderDecoderCache:
                cache.__class__ = EncoderDecoderCacheWithPages
            if _is_new(cache):
                _fit_to(self, cache, kwargs.get("encoder_hidden_states") is not None)
            step = functools.partial(as_one_step, cache, step)
        return step()

    return watched


def _has_pages(cache: Cache) -> bool:
    return any(isinstance(part, PagedCache) for part in parts_of(cache))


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
