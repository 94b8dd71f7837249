"""Gives the gated delta rule of models on "fw" to the kernels.

transformers has no interface for it. Its layers call global functions of their own file, and pass
on the model's keyword arguments. So those functions are wrapped, and a keyword tells them of "fw".
"""

import functools
import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..torch._delta_rule import Call, delta_rule
from ..torch._frontend import is_transformed
from ._obstacles import count_obstacle, find_obstacle_to_kernels

KEYWORD = "flashway_delta_rule"
_FUNCTIONS = (
    "torch_chunk_gated_delta_rule",
    "torch_recurrent_gated_delta_rule",
    "chunk_kimi_delta_attention",
    "recurrent_kimi_delta_attention",
)


@torch.compiler.assume_constant_result
def prepare_delta_rule(kind: type) -> bool:
    """Returns whether this class of model may have such layers."""
    return _prepare_class(kind)


@functools.cache
def _prepare_class(kind: Any) -> bool:
    return sum(_prepare_file(base.__module__) for base in kind.__mro__) > 0


@functools.cache
def _prepare_file(name: str) -> bool:
    # Code from elsewhere may give these names another meaning.
    names = vars(sys.modules[name]) if name.startswith("transformers.models.") else {}
    wrapped = {function: _wrap(names[function]) for function in _FUNCTIONS if function in names}
    names.update(wrapped)
    return bool(wrapped)


def _find_obstacle(tensors: tuple[Tensor, ...], arguments: dict[str, Any]) -> str | None:
    if len(tensors) != 3 or not tensors[0].dtype is tensors[1].dtype is tensors[2].dtype:
        return "a delta rule that takes more than q, k and v of one type"
    # The convolution before the delta rule would still mix the documents, so transformers refuses.
    if arguments.get("cu_seqlens") is not None or arguments.get("seq_idx") is not None:
        return "a delta rule on packed documents"
    if is_transformed():
        return "a transform of the delta rule"
    return find_obstacle_to_kernels(tensors[0])


def _wrap(own: Callable[..., Any]) -> Callable[..., Any]:
    def on_flashway_or_own(*tensors: Tensor, **arguments: Any) -> Any:
        if not arguments.pop(KEYWORD, False):
            return own(*tensors, **arguments)
        if obstacle := _find_obstacle(tensors, arguments):
            count_obstacle(obstacle)
            return own(*tensors, **arguments)
        q, k, v = tensors
        state = arguments.get("initial_state")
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
        return delta_rule(call, bool(arguments.get("output_final_state")))

    return on_flashway_or_own
