"""Gives the gated delta rule of models on "fw" to the kernels, and keeps its documents apart.

transformers has no interface for it. Its layers call global functions of their own file, and pass
on the model's keyword arguments. So those functions are wrapped, and a keyword tells them of "fw".
"""

import functools
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad
from transformers.activations import ACT2FN

from ..torch._delta_rule import Call, delta_rule
from ..torch._frontend import is_transformed
from ._documents import from_offsets, from_position_ids
from ._modes import values_are_hidden
from ._obstacles import count_obstacle, find_obstacle_to_kernels

_KEYWORD = "flashway_delta_rule"
_Function = Callable[..., Any]


class _OnFlashway(NamedTuple):
    documents: Tensor | None
    """Ids that broadcast to [batch, tokens], if the rows are packed."""


def keywords_for_delta_rule(kind: type, given: dict[str, Any]) -> dict[str, Any]:
    """What a class of model needs beside the `given` arguments, if it may have such layers."""
    return {_KEYWORD: _OnFlashway(_documents_in(given))} if _prepare(kind) else {}


def _documents_in(given: dict[str, Any]) -> Tensor | None:
    tokens = given.get("inputs_embeds") if given.get("input_ids") is None else given["input_ids"]
    if given.get("cu_seq_lens_q") is not None and tokens is not None:
        return from_offsets(given["cu_seq_lens_q"], *tokens.shape[:2])
    if given.get("seq_idx") is not None:
        return torch.as_tensor(given["seq_idx"])
    positions = given.get("position_ids")
    if positions is not None and positions.ndim == 3 and positions.shape[0] == 4:
        positions = positions[0]  # Qwen's other three are for images.
    return from_position_ids(positions, given.get("attention_mask"))


def _convolve_within(
    documents: Tensor,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    activation: str | None = None,
    dilation: int = 1,
    **_: Any,
) -> Tensor:
    """The causal convolution of each channel of x, which is [batch, channels, tokens]."""
    tokens, reach = x.shape[2], (weight.shape[1] - 1) * dilation
    # The tokens that a cache has put in front belong to the first document.
    earlier = documents[:, :1].expand(-1, reach + tokens - documents.shape[1])
    ids, padded = torch.cat([earlier, documents], 1)[:, None], pad(x.float(), (reach, 0))
    out = padded.new_zeros(()) if bias is None else bias.float()[:, None]
    for tap, factors in enumerate(weight.float().unbind(1)):
        source = slice(tap * dilation, tap * dilation + tokens)
        is_together = ids[..., source] == ids[..., reach:]
        out = out + factors[:, None] * (padded[..., source] * is_together)
    return (out if activation is None else ACT2FN[activation](out)).to(x.dtype)


def _convolution(own: _Function, *tensors: Tensor, **arguments: Any) -> Any:
    request = arguments.pop(_KEYWORD, None)
    if request is None or request.documents is None or find_obstacle_to_kernels(tensors[0]):
        return own(*tensors, **arguments)
    return _convolve_within(request.documents, *tensors, **arguments)


def _forget_between(documents: Tensor, g: Tensor) -> Tensor:
    """A total decay at each document's first token clears the state."""
    if g.shape[1] != documents.shape[1] and not values_are_hidden(documents):
        raise ValueError("flashway: packed documents cannot go into a cache that records its past")
    starts = pad(documents.diff(dim=1) != 0, (1, 0))[:, : g.shape[1]]
    return g.masked_fill(starts.view(*starts.shape, *[1] * (g.ndim - 2)), -torch.inf)


def _find_obstacle(
    tensors: tuple[Tensor, ...], documents: Tensor | None, arguments: dict[str, Any]
) -> str | None:
    if len(tensors) != 3 or not tensors[0].dtype is tensors[1].dtype is tensors[2].dtype:
        return "a delta rule that takes more than q, k and v of one type"
    if documents is None and arguments.get("cu_seqlens") is not None:
        return "a delta rule with offsets that do not cover its tokens"
    if documents is None and is_transformed():
        return "a transform of the delta rule"
    return find_obstacle_to_kernels(tensors[0])


def _delta_rule(own: _Function, *tensors: Tensor, **arguments: Any) -> Any:
    request = arguments.pop(_KEYWORD, None)
    if request is None:
        return own(*tensors, **arguments)
    if obstacle := _find_obstacle(tensors, request.documents, arguments):
        count_obstacle(obstacle)
        return own(*tensors, **arguments)
    q, k, v = tensors
    g, state = arguments["g"], arguments.get("initial_state")
    call = Call(
        q,
        k,
        v,
        g if request.documents is None else _forget_between(request.documents, g),
        arguments["beta"],
        first_state=None if state is None else state.float(),
        starts=None,
        scale=None,
        normalise=bool(arguments.get("use_qk_l2norm_in_kernel")),
        v_first=False,
    )
    return delta_rule(call, bool(arguments.get("output_final_state")))


@torch.compiler.assume_constant_result
def _prepare(kind: type) -> bool:
    return sum(_prepare_file(base.__module__) for base in kind.__mro__) > 0


@functools.cache
def _prepare_file(file: str) -> bool:
    # Code from elsewhere may give these names another meaning.
    names = vars(sys.modules[file]) if file.startswith("transformers.models.") else {}
    rules = names.keys() & {
        "torch_chunk_gated_delta_rule",
        "torch_recurrent_gated_delta_rule",
        "chunk_kimi_delta_attention",
        "recurrent_kimi_delta_attention",
    }
    for name in rules:
        _wrap(names, name, _delta_rule)
    if rules and "causal_conv1d_fn" in names:
        _wrap(names, "causal_conv1d_fn", _convolution)
    return bool(rules)


def _wrap(names: dict[str, Any], name: str, ours: _Function) -> None:
    # With the `kernels` package each is a module, whose class a pickle finds by this name.
    if isinstance(names[name], torch.nn.Module):
        own, names, name = names[name].forward, vars(names[name]), "forward"
    else:
        own = names[name]

    def wrapped(*tensors: Tensor, **arguments: Any) -> Any:
        return ours(own, *tensors, **arguments)

    names[name] = wrapped
