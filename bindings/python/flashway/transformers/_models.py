"""Prepares each model that is asked to use "fw", and says so if it cannot."""

import functools
import sys
import warnings
from dataclasses import dataclass
from typing import Any

import torch
from transformers import PreTrainedModel

from .._core.stats import Stats, count_fallback, stats
from ._batching import is_step_without_masks, with_masks
from ._chosen_keys import pass_on_token_counts
from ._modes import IS_RECENT, NAME, asked_for_fw, weights_request
from ._packed_calls import Parameters, keep_documents_apart
from ._private import implementation_of
from ._steps import announce_steps

# These give a mask only to the implementations that are called "eager" and "sdpa".
_CHOOSE_BLOCKS = ("minimax_m3_vl_text",)
_parameters_of = functools.cache(Parameters.of)


@dataclass
class _Watch:
    """Sees whether a model's calls reach the kernels, until they have done so once."""

    is_default: bool = False
    """Whether the model was given its default attention in place of "fw"."""
    has_run: bool = False
    is_done: bool = False
    has_warned: bool = False
    before: Stats | None = None


def prepare_new_models() -> None:
    """Wraps the method by which a model accepts an implementation, as nothing can be registered."""
    choose = PreTrainedModel.get_correct_attn_implementation
    finish, restore = PreTrainedModel.post_init, PreTrainedModel.__setstate__

    @functools.wraps(choose)
    def choose_or_prepare(
        model: PreTrainedModel, requested_attention: Any, *a: Any, **k: Any
    ) -> Any:
        if requested_attention != NAME:
            return choose(model, requested_attention, *a, **k)
        return _prepare(model, default=choose(model, None, *a, **k))

    @functools.wraps(finish)
    def finish_and_prepare_parts(model: PreTrainedModel) -> None:
        """The parts of a model that was given its default attention never hear of "fw"."""
        finish(model)
        if model.config.model_type in _CHOOSE_BLOCKS and implementation_of(model) == NAME:
            pass_on_token_counts(model)
        if hasattr(model, "flashway_watch") and model.flashway_watch.is_default:
            for part in model.modules():
                if isinstance(part, PreTrainedModel) and not hasattr(part, "flashway_watch"):
                    part.flashway_watch = _Watch(is_default=True, is_done=True)
                    _wrap_methods(type(part))

    def restore_and_prepare(model: PreTrainedModel, state: dict[str, Any]) -> None:
        """A pickle brings a model's hooks to another process, but not its class's wrapper."""
        restore(model, state)
        if "flashway_watch" in state:
            _wrap_methods(type(model))

    PreTrainedModel.get_correct_attn_implementation = choose_or_prepare
    PreTrainedModel.post_init = finish_and_prepare_parts
    PreTrainedModel.__setstate__ = restore_and_prepare


def _wrap_methods(kind: type) -> None:
    keep_documents_apart(kind)
    announce_steps(kind, "forward")
    announce_steps(kind, "generate")


def _prepare(model: PreTrainedModel, default: str) -> str:
    """Returns the implementation that the model is to use."""
    names = _names_beside(type(model))
    for name, table in names.items():
        # Such a table has a layer class for each implementation, and none of them calls "fw".
        if name.endswith("ATTENTION_CLASSES") and isinstance(table, dict) and "eager" in table:
            table.setdefault(NAME, table.get(default, table["eager"]))
    _wrap_methods(type(model))
    if not hasattr(model, "flashway_watch"):
        model.register_forward_pre_hook(_before_forward, with_kwargs=True)
        model.register_forward_hook(_after_forward, always_call=True)
        model.flashway_watch = _Watch()
    chooses_blocks = model.config.model_type in _CHOOSE_BLOCKS
    if chooses_blocks and IS_RECENT:
        pass_on_token_counts(model)  # A model that is still being built gets this in post_init.
        return NAME
    if not chooses_blocks and not _does_its_own_attention(model, names):
        return NAME
    model.flashway_watch.is_default = True
    _warn_once(model, f'it does its own attention, and runs with "{default}"')
    return default


def _names_beside(kind: type) -> dict[str, Any]:
    """The global names of the files that define a model class and its bases."""
    bases = kind.__mro__[: kind.__mro__.index(PreTrainedModel)]
    files = [sys.modules[base.__module__] for base in bases if base.__module__ in sys.modules]
    return {name: value for file in files for name, value in vars(file).items()}


def _does_its_own_attention(model: PreTrainedModel, names: dict[str, Any]) -> bool:
    """Whether that is certain before it runs. Such a model may test for the names that it knows."""
    if model.config.sub_configs or "ALL_ATTENTION_FUNCTIONS" in names:
        return False
    files = {base.__module__ for base in type(model).__mro__}
    layers = [
        value
        for name, value in names.items()
        if "Attention" in name and isinstance(value, type) and issubclass(value, torch.nn.Module)
    ]
    return bool(layers) and all(
        base.__module__ in files or base.__module__.startswith("torch.") or base is object
        for layer in layers
        for base in layer.__mro__
    )


def _warn_once(model: PreTrainedModel, why: str) -> None:
    if not model.flashway_watch.has_warned:
        model.flashway_watch.has_warned = True
        warnings.warn(f'flashway: {type(model).__name__} cannot use "{NAME}": {why}', stacklevel=2)


def _before_forward(model: PreTrainedModel, args: Any, kwargs: dict[str, Any]) -> Any:
    """Reads the arguments that many models keep from their attention function."""
    is_compiling = torch.compiler.is_compiling()
    if not is_compiling and asked_for_fw(model):
        _start_watching(model)
    if implementation_of(model) != NAME:
        return None
    if is_step_without_masks(kwargs):
        return args, with_masks(model, kwargs)
    if not is_compiling and weights_request.model is None:
        positional = _parameters_of(type(model).forward).positional
        given = {**dict(zip(positional, args, strict=False)), **kwargs}
        if given.get("output_attentions"):
            weights_request.model = model
    return None


def _start_watching(model: PreTrainedModel) -> None:
    """The outermost model that is called speaks for its parts."""
    watch = model.flashway_watch
    if watch.is_done or torch.jit.is_tracing():  # An export has to do without the kernels.
        return
    if not watch.has_run:
        watch.has_run = True
        for part in model.modules():
            if part is not model and hasattr(part, "flashway_watch"):
                part.flashway_watch.is_done = True
    watch.before = stats()


def _after_forward(model: PreTrainedModel, args: Any, output: Any) -> None:
    """It also runs after an exception, and then `output` is None."""
    if torch.compiler.is_compiling():
        return
    if weights_request.model is model:
        weights_request.model = None
    watch = model.flashway_watch
    before, watch.before = watch.before, None
    if before is None or output is None:
        return
    after = stats()
    if after.calls > before.calls:
        watch.is_done = True
    elif reasons := [x for x, n in after.fallbacks.items() if n > before.fallbacks.get(x, 0)]:
        _warn_once(model, f"all its calls were handed back, for {' and '.join(reasons)}")
    else:
        count_fallback("a model that does not call transformers' attention interface")
        _warn_once(model, "it does its own attention, or has none")
