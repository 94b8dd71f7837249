"""Shows a cache the calls that may change it, so that it refuses to go on after half a step.

A model on "fw" announces its calls through a wrapper. Any other is found on the stack.
"""

import functools
import weakref
from collections.abc import Callable
from types import FrameType
from typing import Any

import torch
from transformers import PreTrainedModel
from transformers.cache_utils import Cache, DynamicCache, EncoderDecoderCache

from ._cache_layers import PagedLayer
from ._frames import arguments_of, has_raised, has_returned, running_calls
from ._modes import asked_for_fw

_OF_MODELS = {"forward", "generate"}
_OF_BOTH_PARTS = {"reset", "reorder_cache", "batch_repeat_interleave", "batch_select_indices"}
_Contents = list[Any] | None
_caches: "weakref.WeakValueDictionary[int, Guarded]" = weakref.WeakValueDictionary()


class Guarded(DynamicCache):
    """After an exception in a step, it goes on only if it provably holds what it held."""

    knows_its_model = False
    has_half_a_step = False
    fit_to: Callable[[PreTrainedModel, bool], None]

    def __init__(self) -> None:
        Cache.__init__(self, layers=[])
        self._is_announced = False
        self._calls: dict[FrameType, _Contents] = {}  # With what the cache held before each.
        # A frame and its cache hold each other, so dropped caches would pile up until a collection.
        for reference in _caches.valuerefs():
            if (other := reference()) is not None:
                other._forget_returned_calls()
        _caches[id(self)] = self

    @property
    def layers(self) -> list[Any]:
        """Every use of the cache comes through here."""
        if not self._is_announced:
            self._follow_calls()
        return self._layers

    @layers.setter
    def layers(self, layers: list[Any]) -> None:
        self._layers = layers

    @torch.compiler.disable(recursive=False)
    def as_one_step(self, step: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        self._usable_layers()
        before, was_announced = self._contents(), self._is_announced
        try:
            self._is_announced = True
            return step(*args, **kwargs)
        except BaseException:
            self._after_exception(before)
            raise
        finally:
            self._is_announced = was_announced

    @torch.compiler.disable
    def _follow_calls(self) -> None:
        running = running_calls(_OF_MODELS | _OF_BOTH_PARTS)
        self._forget_returned_calls()
        for frame, before in self._calls.copy().items():
            if frame not in running and has_raised(frame):
                self._after_exception(before)
                self._calls.pop(frame, None)
        for frame in running:
            given = {} if frame in self._calls else arguments_of(frame)
            owner = next(iter(given.values()), None)
            if isinstance(owner, PreTrainedModel) and self in _caches_for(owner, (), given):
                self._calls[frame] = self._contents()
                self._usable_layers()  # A model with only recurrent layers never calls `update`.
            elif isinstance(owner, EncoderDecoderCache) and self in _parts_of(owner):
                self._calls[frame] = self._contents()

    def _forget_returned_calls(self) -> None:
        for frame in filter(has_returned, self._calls.copy()):
            self._calls.pop(frame, None)

    def _usable_layers(self) -> list[Any]:
        layers = self.layers
        if self.has_half_a_step:
            raise ValueError(
                "flashway: an exception left this PagedCache in the middle of a step, so its "
                "layers hold different tokens, or some whose results were lost; reset() it"
            )
        return layers

    def _after_exception(self, before: _Contents) -> None:
        had_half_a_step = self.has_half_a_step
        self.has_half_a_step = True  # A second interrupt may cut the comparison short.
        if before is not None and self._contents() == before:
            self.has_half_a_step = had_half_a_step or not all(x.is_whole() for x in self._layers)

    @torch.compiler.disable
    def _contents(self) -> _Contents:
        """None if there is a layer, such as a recurrent one, that a model can change unseen."""
        if any(type(layer) is not PagedLayer for layer in self._layers):
            return None
        return [(i, contents) for i, x in enumerate(self._layers) if (contents := x.contents())]


def announce_steps(kind: Any, name: str) -> None:
    """Wraps a model's method, since a hook sees no `generate`, direct `forward` or interrupt."""
    if not hasattr(kind, name) or hasattr(getattr(kind, name), "flashway_announces"):
        return
    own = vars(kind).get(name)

    @functools.wraps(getattr(kind, name))
    def announced(model: PreTrainedModel, /, *args: Any, **kwargs: Any) -> Any:
        step = functools.partial(own, model) if own else getattr(super(kind, model), name)
        for cache in _caches_for(model, args, kwargs) if asked_for_fw(model) else ():
            step = functools.partial(cache.as_one_step, step)
        return step(*args, **kwargs)

    vars(announced)["flashway_announces"] = True
    setattr(kind, name, announced)


def _caches_for(model: PreTrainedModel, args: Any, kwargs: dict[str, Any]) -> list[Guarded]:
    """Those among the arguments, under any name. A new one takes its layers from the model."""
    caches = [x for x in (*args, *kwargs.values()) if isinstance(x, Cache)]
    for cache in caches:
        first = _parts_of(cache)[0]
        if isinstance(first, Guarded) and not first.knows_its_model:
            has_encoder = kwargs.get("encoder_hidden_states") is not None
            first.fit_to(model, first is cache and (has_encoder or model.config.is_encoder_decoder))
    return [part for cache in caches for part in _parts_of(cache) if isinstance(part, Guarded)]


def _parts_of(cache: Cache) -> list[Cache]:
    if isinstance(cache, EncoderDecoderCache):
        return [cache.self_attention_cache, cache.cross_attention_cache]
    return [cache]
