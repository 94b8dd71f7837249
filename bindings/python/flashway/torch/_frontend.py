"""The frontend for PyTorch."""

import math
from collections.abc import Callable
from numbers import Integral
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .._core.call import SerialisedCall
from .._core.codes import Field
from . import _autograd, _operators, _private
from ._operators import eager_forward, forward_operator

SHARDS = False
settings = _private.settings


def asarray(name: str, value: Any) -> Tensor:
    if not isinstance(value, Tensor):
        return _copied(name, value)
    if not (value.is_cpu or value.is_meta):
        raise ValueError(f"flashway: {name} is on {value.device}; expected the CPU")
    if value.layout != torch.strided or value.is_nested:
        raise TypeError(f"flashway: {name} is a sparse or nested tensor; expected a plain one")
    return value.resolve_neg()


def _copied(name: str, value: Any) -> Tensor:
    """Autograd cannot tell if a NumPy array changes before backward, so it is not shared."""
    if torch.compiler.is_compiling():
        return torch.as_tensor(value, device="cpu").clone()
    array = np.array(value, order="C")
    if array.dtype.kind not in "biuf" or not array.dtype.isnative:
        raise TypeError(f"flashway: {name} has the type {array.dtype}; expected a PyTorch tensor")
    return torch.from_numpy(array)


def arange(count: int) -> Tensor:
    return torch.arange(count, device="cpu")


def allocator(like: Tensor, shape: tuple[int, ...], in_float32: bool) -> Callable[[Tensor], Tensor]:
    strides = tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))
    return _operators.allocator(like, shape, torch.float32 if in_float32 else like.dtype, strides)


def float32_precision() -> str:
    """TF32 is finer than any of the kernels' roundings beside a large channel, so it is exact."""
    return "bf16" if not _private.is_recorded() and _private.allows_bf16() else "tensor"


def code_for_operator(call: SerialisedCall) -> list[int]:
    """A graph is not traced again when the setting changes, so its operators have to read that."""
    if call.follows_setting and _private.is_recorded():
        return [call.code[0], Field.PRECISION_WHEN_RUN, 1, *call.code[1:]]
    return call.code


def is_integer(value: Any) -> bool:
    return isinstance(value, int | torch.SymInt | Integral)


def seed_words(seed: Any) -> Any:
    if seed is None:
        return torch.randint(2**63 - 1, (), device="cpu")
    if not is_integer(seed):
        return seed
    return torch.scalar_tensor((seed + 2**63) % 2**64 - 2**63, dtype=torch.int64)


def autocast(q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Casts as autocast does for PyTorch's own attention."""
    if not torch.is_autocast_enabled("cpu"):
        return q, k, v

    def cast(x: Tensor) -> Tensor:
        eligible = isinstance(x, Tensor) and x.is_floating_point() and x.dtype != torch.float64
        return x.to(torch.get_autocast_dtype("cpu")) if eligible else x

    return cast(q), cast(k), cast(v)


def is_transformed() -> bool:
    """Whether torch.func or forward mode is at work."""
    return _private.is_in_torch_func() or _private.is_in_forward_mode()


def _check_devices(arrays: list[Tensor]) -> None:
    if not arrays[0].is_meta and any(x.is_meta for x in arrays):
        raise ValueError("flashway: q is on the CPU, but another argument is on meta")


def forward_for(
    call: SerialisedCall, return_lse: bool, strides: tuple[int, ...] | None = None
) -> Callable[..., Any]:
    """The output gets these strides, if they are given."""
    if _private.are_plain(*call.arrays):
        if _private.needs_gradients(*call.arrays):
            return _autograd.with_gradients(call, eager_forward(call, True, strides))
        return eager_forward(call, return_lse, strides)
    _check_devices(call.arrays)
    code, reals = code_for_operator(call), call.reals

    def forward(*arrays: Tensor) -> tuple[Tensor, Tensor]:
        out, lse = forward_operator(list(arrays), code, reals)
        if strides is not None and out.stride() != strides:
            out = out.new_empty_strided(out.shape, strides).copy_(out)
        return out, lse

    return forward


def result_of(step: int, call: SerialisedCall, shape: tuple[int, ...]) -> Any:
    _check_devices(call.arrays)
    return _operators.BY_STEP[step](call.arrays, code_for_operator(call), call.reals, shape)[0]
