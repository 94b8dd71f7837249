"""The attention that a model has without "fw", which "fw" must match and can hand a call to."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedConfig, PreTrainedModel
from transformers.integrations.sdpa_attention import sdpa_attention_forward

from ._private import supports_sdpa


@torch.compiler.assume_constant_result
def defaults_to_eager(config_class: type) -> bool:
    """Whether the models of this config get "eager" by default, and not "sdpa"."""
    return _defaults_to_eager(config_class)


@functools.cache
def _defaults_to_eager(config_class: type) -> bool:
    models = _leaves(PreTrainedModel)
    for kind in config_class.__mro__:
        if kind is PreTrainedConfig:
            break
        beside = [model for model in models if _package_of(model) == _package_of(kind)]
        # A part of a model may have a config of its own, but no model class.
        if found := [model for model in beside if model.config_class is kind] or beside:
            return not any(map(supports_sdpa, found))
    return False


def _leaves(kind: type) -> list[Any]:
    """The subclasses that no class of their own package extends, which leaves the bases out."""
    children = kind.__subclasses__()
    is_base = any(_package_of(child) == _package_of(kind) for child in children)
    return ([] if is_base else [kind]) + [leaf for child in children for leaf in _leaves(child)]


def _package_of(kind: type) -> str:
    return kind.__module__.rpartition(".")[0] or kind.__module__


def _eager_function_of(module: torch.nn.Module) -> Callable[..., Any] | None:
    """The function that the layer's `forward` names for eager attention."""
    for kind in type(module).__mro__:
        if "forward" in kind.__dict__:
            forward = inspect.unwrap(kind.forward)  # type: ignore[attr-defined]
            for name in forward.__code__.co_names:
                if name.endswith("eager_attention_forward"):
                    return forward.__globals__[name]  # type: ignore[no-any-return]
    return None


def hand_back(
    module: torch.nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    documents: tuple[Tensor, Tensor] | None,
    *,
    is_causal: bool,
    follows_eager: bool,
    wants_weights: bool,
    arguments: dict[str, Any],
) -> tuple[Tensor, Tensor | None]:
    """Runs the model's own function. `is_causal` says what a missing mask means."""
    eager = _eager_function_of(module) if follows_eager or wants_weights else None
    if mask is None and is_causal and (eager is not None or documents is not None):
        mask = query.new_ones(1, 1, query.shape[2], key.shape[2], dtype=torch.bool).tril()
    lowest = torch.finfo(query.dtype).min
    if documents is not None:
        together = documents[0][:, None, :, None] == documents[1][:, None, None, :]
        mask = together if mask is None else mask
        mask = mask & together if mask.dtype == torch.bool else torch.where(together, mask, lowest)
    if eager is None:
        if follows_eager or wants_weights:
            raise NotImplementedError(
                f"flashway: this call of {type(module).__name__} needs its eager attention, which "
                'its forward does not name; use attn_implementation="eager"'
            )
        return sdpa_attention_forward(module, query, key, value, mask, **arguments)  # type: ignore[no-any-return]
    if mask is None or mask.dtype != torch.bool:
        return eager(module, query, key, value, mask, **arguments)  # type: ignore[no-any-return]
    additive = torch.where(mask, query.new_zeros(()), lowest)
    out, weights = eager(module, query, key, value, additive, **arguments)
    if not follows_eager and arguments.get("position_bias") is None:
        out = out * mask.any(-1, keepdim=True).transpose(1, 2)  # SDPA's empty rows are 0.
    return out, weights
