"""Makes a cache refuse to go on once an exception has left it with half a step."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from transformers.cache_utils import EncoderDecoderCache

from ._cache_layers import PagedLayer


class Guarded:
    """A cache that remembers such an exception, also in its copies and pickles."""

    has_half_a_step = False


def parts_of(cache: Any) -> list[Any]:
    if isinstance(cache, EncoderDecoderCache):
        return [cache.self_attention_cache, cache.cross_attention_cache]
    return [cache]


def mark(cache: Any, has_half_a_step: bool) -> None:
    for part in parts_of(cache):
        if isinstance(part, Guarded):
            part.has_half_a_step = has_half_a_step


def refuse_half_a_step(cache: Any) -> None:
    if any(isinstance(part, Guarded) and part.has_half_a_step for part in parts_of(cache)):
        raise ValueError(
            "flashway: an exception left this PagedCache in the middle of a step, so its layers "
            "hold different tokens, or some whose results were lost; reset() it"
        )


@torch.compiler.disable(recursive=False)
def as_one_step(cache: Any, step: Callable[[], Any]) -> Any:
    """After an exception in `step`, the cache goes on only if it provably holds what it held."""
    before = _contents_of(cache)
    try:
        return step()
    except BaseException:
        was_marked = any(getattr(part, "has_half_a_step", False) for part in parts_of(cache))
        mark(cache, True)  # A second interrupt may cut the comparison short.
        if not was_marked and before is not None and _still_holds(cache, before):
            mark(cache, False)
        raise


def in_one_step(method: Callable[..., Any]) -> Callable[..., Any]:
    """For the methods of a cache that change one layer after another."""

    @functools.wraps(method)
    def guarded(cache: Any, *args: Any, **kwargs: Any) -> Any:
        return as_one_step(cache, lambda: method(cache, *args, **kwargs))

    return guarded


@torch.compiler.disable
def _contents_of(cache: Any) -> list[Any] | None:
    """None if there is a layer, such as a recurrent one, that a model can change unseen."""
    refuse_half_a_step(cache)
    return _read_contents(cache)


def _read_contents(cache: Any) -> list[Any] | None:
    layers = _layers_of(cache)
    if any(type(layer) is not PagedLayer for layer in layers):
        return None
    return [(i, contents) for i, x in enumerate(layers) if (contents := x.contents())]


def _still_holds(cache: Any, contents: list[Any]) -> bool:
    return _read_contents(cache) == contents and all(x.is_whole() for x in _layers_of(cache))


def _layers_of(cache: Any) -> list[Any]:
    return [layer for part in parts_of(cache) for layer in part.layers]
