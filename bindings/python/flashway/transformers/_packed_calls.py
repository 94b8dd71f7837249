"""Gives each packed document of a model's call its own result, or refuses the call.

The documents go to the model's text part, below its head and beside its other parts. That part runs
once if it is known to keep them apart, and otherwise once for each.
"""

import functools
import inspect
import threading
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers import PreTrainedModel

from ..torch._private import is_in_torch_func
from ._delta_rule import keywords_for_delta_rule
from ._documents import KEYWORD, marked_in, positions_within, readable, refuse_if_packed
from ._modes import asked_for_fw, constant_for_model, is_asked_for_weights
from ._obstacles import find_obstacle_to_kernels
from ._one_by_one import InseparableError, one_by_one
from ._one_pass import (
    adds_only_a_head,
    depends_on_the_length,
    has_only_known_layers,
    is_from_elsewhere,
)

_Forward = Callable[..., Any]


class Parameters(NamedTuple):
    """Those of a `forward`, after `self`."""

    positional: tuple[str, ...]
    takes_any_keyword: bool

    @staticmethod
    def of(forward: _Forward) -> "Parameters":
        parameters = list(inspect.signature(forward).parameters.values())[1:]
        positional = tuple(x.name for x in parameters if x.kind is x.POSITIONAL_OR_KEYWORD)
        return Parameters(positional, any(x.kind is x.VAR_KEYWORD for x in parameters))


class _HandedDown(threading.local):
    """Documents on their way to a text part, as many heads pass no marks on."""

    part: PreTrainedModel | None = None
    documents: Tensor | None = None


_handed_down = _HandedDown()


def keep_documents_apart(kind: Any) -> None:
    """Wraps the class's `forward`, since a hook can neither repeat it nor see a direct call."""
    forward = kind.forward
    if hasattr(forward, "flashway_parameters"):
        return
    parameters = Parameters.of(forward)

    @functools.wraps(forward)
    def forward_by_documents(self: PreTrainedModel, *args: Any, **kwargs: Any) -> Any:
        if not asked_for_fw(self):
            return forward(self, *args, **kwargs)
        if not torch.jit.is_tracing():
            return _call(self, forward, parameters, args, kwargs)
        # The tracer warns of each look at a size. Ours choose a way that serves other sizes too.
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "", torch.jit.TracerWarning, __package__)
            return _call(self, forward, parameters, args, kwargs)

    vars(forward_by_documents)["flashway_parameters"] = parameters
    kind.forward = forward_by_documents


def _call(
    model: PreTrainedModel,
    forward: _Forward,
    parameters: Parameters,
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
) -> Any:
    def run(args: tuple[Any, ...], kwargs: dict[str, Any], documents: Tensor | None = None) -> Any:
        more = {}
        if parameters.takes_any_keyword and not model.config.sub_configs:
            more = keywords_for_delta_rule(type(model), documents)
        return forward(model, *args, **{**kwargs, **more})

    given = {**dict(zip(parameters.positional, args, strict=False)), **kwargs}
    was_handed_down = not torch.compiler.is_compiling() and _handed_down.part is model
    if was_handed_down:
        given[KEYWORD], _handed_down.part = _handed_down.documents, None
    documents = _documents_of(model, given)
    if documents is None:
        if was_handed_down:
            refuse_if_packed(given[KEYWORD], f"{type(model).__name__} is given other tokens")
        return run(args, kwargs)
    name, known = type(model).__name__, readable(documents)
    if model.config.is_encoder_decoder and _has_two_sides(model):
        refuse_if_packed(documents, f"{name} has an encoder and a decoder; pad them")
        return run(args, kwargs)

    part = _text_part_of(model, given)
    if part is model and "position_ids" in parameters.positional:
        _check_positions(model, given.get("position_ids"), documents)
    in_one_pass = parameters.takes_any_keyword and _goes_in_one_pass(part, given, documents)
    if known is None and not in_one_pass:
        refuse_if_packed(
            documents,
            f"{name} has to run them one by one, which compiled code and vmap cannot; pad them",
        )
        return run(args, kwargs)
    if not in_one_pass and not was_handed_down and given.get("use_cache"):
        refuse_if_packed(documents, f"{name} runs them one by one, and so cannot honour use_cache")
    if part is not model:
        if known is None:
            return run(args, {**kwargs, KEYWORD: documents})
        return _hand_down(part, known, lambda: run(args, kwargs))
    if len(args) > len(parameters.positional):
        refuse_if_packed(documents, f"{name} was given arguments without names")
        return run(args, kwargs)
    if in_one_pass:
        if given.get("position_ids") is None:
            given["position_ids"] = positions_within(documents)
        return run((), {**given, KEYWORD: documents}, documents)
    assert known is not None
    if "use_cache" in parameters.positional:
        given["use_cache"] = False
    try:
        return one_by_one(lambda **call: run((), call), given, known)
    except InseparableError as what:
        raise ValueError(
            f"flashway: this batch has packed documents, which {name} runs one by one, but "
            f"{what} has no part for each; pad them"
        ) from None


def _check_positions(model: PreTrainedModel, positions: Tensor | None, documents: Tensor) -> None:
    if positions is not None and (first := _first_position_of(model)):
        refuse_if_packed(
            documents * (positions == 0).any(),
            f"their position_ids count from 0, and {type(model).__name__} counts from {first}; "
            f"give the collator position_ids_start={first}",
        )


@constant_for_model
def _first_position_of(model: PreTrainedModel) -> int:
    """RoBERTa and its kin keep the first rows of their table of positions for padding."""
    for layer in model.children():
        table = getattr(layer, "position_embeddings", getattr(layer, "weights", None))
        if table is not None and hasattr(layer, "create_position_ids_from_inputs_embeds"):
            return int(layer.padding_idx) + 1
        if isinstance(table, torch.nn.Embedding) and hasattr(layer, "position_ids"):
            return int(table.num_embeddings - layer.position_ids.shape[-1])
    return 0


def _has_two_sides(model: PreTrainedModel) -> bool:
    """An encoder or a decoder that is called alone may share the config of the whole."""
    return any(name.endswith("decoder") for name, _ in model.base_model.named_children())


def _documents_of(model: PreTrainedModel, given: dict[str, Any]) -> Tensor | None:
    if "read_index" in given:  # In continuous batching, the mask keeps the requests apart.
        return None
    tokens = given.get("inputs_embeds") if given.get("input_ids") is None else given["input_ids"]
    if tokens is None and is_from_elsewhere(model) and model.main_input_name == "input_ids":
        tokens = next(iter(given.values()), None)
    if not isinstance(tokens, Tensor) or tokens.ndim < 2 or tokens.shape[1] < 2:
        return None
    return marked_in(given, tokens.shape[0], tokens.shape[1])


def _text_part_of(model: PreTrainedModel, given: dict[str, Any]) -> PreTrainedModel:
    children = dict(model.named_children())
    names = [model.base_model_prefix, "model", "language_model", "text_model"]
    if "encoder" not in children:
        names.append("decoder")
    for name in names:
        part = children.get(name)
        if isinstance(part, PreTrainedModel) and asked_for_fw(part):
            # Only the head itself can weigh the documents' shares of its loss.
            has_loss = given.get("labels") is not None
            if not is_from_elsewhere(model) or (has_loss and adds_only_a_head(model, part)):
                return _text_part_of(part, given)
    return model


def _goes_in_one_pass(model: PreTrainedModel, given: dict[str, Any], documents: Tensor) -> bool:
    config = model.config
    if not has_only_known_layers(model) or depends_on_the_length(config, documents.shape[1]):
        return False
    # A model with absolute positions alone knows from which number they count.
    if given.get("position_ids") is None and not getattr(config, "rope_parameters", None):
        return False
    if readable(documents) is None:
        return True
    # The attention that calls are handed back to lets a NaN through its mask.
    return not (
        find_obstacle_to_kernels(torch.empty(0, dtype=model.dtype, device=model.device))
        or is_in_torch_func()
        or given.get("output_attentions", config.output_attentions)
        or is_asked_for_weights()
    )


def _hand_down(part: PreTrainedModel, documents: Tensor, run: Callable[[], Any]) -> Any:
    keep_documents_apart(type(part))
    _handed_down.part, _handed_down.documents = part, documents
    try:
        result = run()
        if _handed_down.part is part:
            refuse_if_packed(documents, f"they did not reach {type(part).__name__}; pad them")
        return result
    finally:
        _handed_down.part = _handed_down.documents = None
