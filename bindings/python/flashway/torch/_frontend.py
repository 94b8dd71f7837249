"""The frontend for PyTorch."""

from numbers import Integral
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .._core.call import SerialisedCall
from . import _autograd, _direct, _private  # noqa: F401  The first adds the derivatives.
from ._operators import forward, forward_operator, weights_operator

SHARDS = False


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


def empty(like: Tensor, shape: tuple[int, ...], in_float32: bool) -> Tensor:
    return like.new_empty(shape, dtype=torch.float32 if in_float32 else like.dtype)


def float32_precision() -> str:
    """`torch.set_float32_matmul_precision` sets this too, and its own getter may raise."""
    if torch.compiler.is_compiling():
        return "int16" if _allows_tf32_everywhere() else "tensor"
    return _direct.PRECISIONS.get(torch.backends.mkldnn.matmul.fp32_precision, "tensor")


@torch.compiler.assume_constant_result
def _allows_tf32_everywhere() -> bool:
    """Compiled code is traced again only if CUDA's setting changes, which knows nothing of bf16."""
    on_cpu, on_cuda = (
        x.matmul.fp32_precision for x in (torch.backends.mkldnn, torch.backends.cuda)
    )
    return on_cpu in _direct.PRECISIONS and on_cuda == "tf32"


def is_integer(value: Any) -> bool:
    return isinstance(value, int | torch.SymInt | Integral)


def seed_words(seed: Any) -> Any:
    if seed is None:
        return torch.randint(2**63 - 1, (), device="cpu")
    return (
        torch.scalar_tensor((seed + 2**63) % 2**64 - 2**63, dtype=torch.int64)
        if is_integer(seed)
        else seed
    )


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


def attend(call: SerialisedCall, return_lse: bool) -> tuple[Tensor, Tensor]:
    arrays = call.arrays
    if _direct.is_unobserved(*arrays):
        out, lse = forward(arrays, call.code, call.reals)
        return out, lse
    if not arrays[0].is_meta and any(x.is_meta for x in arrays):
        raise ValueError("flashway: q is on the CPU, but another argument is on meta")
    out, lse = forward_operator(arrays, call.code, call.reals)
    return out, lse


def weights(call: SerialisedCall, shape: tuple[int, ...]) -> Tensor:
    result: Tensor = weights_operator(call.arrays, call.code, call.reals, shape)[0]
    return result
