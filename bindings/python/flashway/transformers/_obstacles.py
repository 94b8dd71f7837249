"""Finds the calls that go back to the model's default attention."""

from typing import Any

import torch
from torch import Tensor

from .._core.native import type_name
from .._core.stats import count_fallback
from ..torch._operators import FLOAT_TYPES
from ..torch._private import has_dispatch_of_its_own, needs_gradients
from ._lazy import source_of

# Arguments by which some models change the result, in ways that flashway does not compute.
_UNSERVED = ("block_indices", "sinks", "head_mask")


def find_obstacle_to_kernels(query: Tensor) -> str | None:
    """What keeps any of the kernels from a call with these queries."""
    if not query.is_cpu:
        return f"tensors on {query.device.type}"
    if type(query) is not Tensor and has_dispatch_of_its_own(query):
        return f"a tensor of the class {type(query).__name__}"
    if query.dtype not in FLOAT_TYPES:
        return type_name(query.dtype)
    if torch.jit.is_tracing():
        return "tracing for TorchScript"
    if torch.compiler.is_compiling() and torch.onnx.is_in_onnx_export():
        return "export to ONNX"
    return None


def find_obstacle(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    wants_weights: bool,
    arguments: dict[str, Any],
) -> str | None:
    """Why the kernels cannot give what the model's default attention gives, if they cannot."""
    if obstacle := find_obstacle_to_kernels(query):
        return obstacle
    if not (query.dtype is key.dtype is value.dtype or torch.is_autocast_enabled("cpu")):
        return "queries, keys and values of different types"
    shape = query.shape
    if not len(shape) == key.ndim == value.ndim == 4 or (
        shape[0] != 1 and shape[0] != key.shape[0]
    ):
        return "tensors that are not [batch, heads, tokens, dim]"
    for name in _UNSERVED:
        if name in arguments and arguments[name] is not None and arguments[name] is not False:
            return f"the argument {name}"
    if isinstance(arguments.get("scaling"), Tensor):
        return "a scale that is a tensor"
    if arguments.get("dropout") == 1:
        return "a dropout of 1"
    if mask is not None:
        if mask.dtype is not torch.bool and mask.dtype not in FLOAT_TYPES:
            return f"a mask of {type_name(mask.dtype)}"
        if source_of(mask) and (mask.shape[2] != shape[2] or mask.shape[3] != key.shape[2]):
            return "a mask that was made for other lengths"
    if wants_weights and needs_gradients(query, key, value, mask, arguments.get("position_bias")):
        return "output_attentions with gradients"
    if wants_weights and arguments.get("s_aux") is not None:
        return "output_attentions with sinks"  # Models differ on whether the weights sum to 1.
    return None


@torch.compiler.assume_constant_result
def count_obstacle(reason: str) -> None:
    """Compiled code counts when it is traced."""
    count_fallback(reason)
