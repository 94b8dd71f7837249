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
from ._documents import refuse_if_packed
from ._obstacles import count_obstacle, find_obstacle_to_kernels

_KEYWORD = "flashway_delta_rule"
_Function = Callable[..., Any]


class _OnFlashway(NamedTuple):
    documents: Tensor | None = None
    """Ids of [batch, tokens] that rise from 0 along each row, if the rows may be packed."""
    starts: Tensor | None = None
    """Where each document starts in the rows laid end to end, and where the last one ends."""


def keywords_for_delta_rule(kind: type, documents: Tensor | None) -> dict[str, Any]:
    """What a class of model needs beside its arguments, if it may have such layers."""
    if not _prepare(kind):
        return {}
    if documents is None:
        return {_KEYWORD: _OnFlashway()}
    is_start = pad(documents[:, 1:] != documents[:, :-1], (1, 0), value=True).flatten()
    return {_KEYWORD: _OnFlashway(documents, pad(is_start, (0, 1), value=True).nonzero()[:, 0])}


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
        out = out + factors[:, None] * padded[..., source].where(is_together, 0)
    return (out if activation is None else ACT2FN[activation](out)).to(x.dtype)


def _convolution(own: _Function, *tensors: Tensor, **arguments: Any) -> Any:
    request = arguments.pop(_KEYWORD, None)
    if request is None or request.documents is None or find_obstacle_to_kernels(tensors[0]):
        return own(*tensors, **arguments)
    return _convolve_within(request.documents, *tensors, **arguments)


def _by_documents(
    call: Call, documents: Tensor, starts: Tensor, with_last_state: bool
) -> tuple[Tensor, Tensor | None]:
    """A row's first document takes its first state, and its last document gives the last one."""
    counts = documents[:, -1] + 1
    ends, states = counts.cumsum(0), call.first_state
    if states is not None:
        zeros = states.new_zeros(starts.shape[0] - 1, *states.shape[1:])
        states = zeros.index_copy(0, ends - counts, states)
    tokens = {x: getattr(call, x).flatten(0, 1)[None] for x in ("q", "k", "v", "g", "beta")}
    joined = call._replace(**tokens, first_state=states, starts=starts)
    out, states = delta_rule(joined, with_last_state)
    return out.view(call.v.shape), None if states is None else states[ends - 1]


def _find_obstacle(tensors: tuple[Tensor, ...]) -> str | None:
    if len(tensors) != 3 or not tensors[0].dtype is tensors[1].dtype is tensors[2].dtype:
        return "a delta rule that takes more than q, k and v of one type"
    if is_transformed():
        return "a transform of the delta rule"
    return find_obstacle_to_kernels(tensors[0])


def _delta_rule(own: _Function, *tensors: Tensor, **arguments: Any) -> Any:
    request = arguments.pop(_KEYWORD, None)
    if request is None:
        return own(*tensors, **arguments)
    documents = request.documents
    if obstacle := _find_obstacle(tensors):
        if documents is not None:
            refuse_if_packed(documents, f"the delta rule would mix them, for {obstacle}")
        count_obstacle(obstacle)
        return own(*tensors, **arguments)
    q, k, v = tensors
    state, with_last_state = arguments.get("initial_state"), arguments.get("output_final_state")
    call = Call(
        q,
        k,
        v,
        arguments["g"],
        arguments["beta"],
        first_state=None if state is None else state.float(),
        starts=None,
        scale=None,
        normalise=bool(arguments.get("use_qk_l2norm_in_kernel")),
        v_first=False,
    )
    if documents is not None:
        if q.shape[1] == documents.shape[1]:
            return _by_documents(call, documents, request.starts, bool(with_last_state))
        refuse_if_packed(documents, "its cache records its past")
    return delta_rule(call, bool(with_last_state))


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
    if rules and names.get("causal_conv1d_fn") is not None:  # Older releases may have None there.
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
