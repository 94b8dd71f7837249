"""The operators flashway::attention, attention_backward and weights, on PyTorch's threads.

Each takes a program's arrays, code and reals. Saved graphs hold those, so they are a stored format.
"""

import ctypes
import os
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from .._core import native
from .._core.serialise import FLOAT_OUT, gradient_bits, result_shapes

_torch_c = ctypes.CDLL(torch._C.__file__)
_set_threads = native.library.flashway_python_set_torch_threads
_set_threads(_torch_c.torch_parallel_for, _torch_c.torch_get_num_threads)
# OpenMP's threads do not survive a fork, and it would wait for them for ever.
os.register_at_fork(after_in_child=lambda: _set_threads(None, None))

_library = torch.library.Library("flashway", "DEF")
_library.define(
    "attention(Tensor[] arrays, SymInt[] code, float[] reals) -> Tensor[]",
    tags=(torch.Tag.needs_exact_strides, torch.Tag.pt2_compliant_tag),
)
_library.define(
    "attention_backward(Tensor[] arrays, SymInt[] code, float[] reals, int wanted) -> Tensor[]",
    tags=(torch.Tag.needs_exact_strides, torch.Tag.pt2_compliant_tag),
)
_library.define(
    "weights(Tensor[] arrays, SymInt[] code, float[] reals, SymInt[] shape) -> Tensor[]",
    tags=(torch.Tag.needs_exact_strides, torch.Tag.pt2_compliant_tag),
)
weights_operator = torch.ops.flashway.weights.default
forward_operator = torch.ops.flashway.attention.default
backward_operator = torch.ops.flashway.attention_backward.default


def _in_order_of(model: Tensor, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    """Heads and tokens lie in memory as the model's do, so that undoing a transpose is free."""
    strides = model.stride()
    if strides[1] >= strides[2] or shape[1] == 1 or shape[2] == 1:
        return model.new_empty(shape, dtype=dtype)
    second, third, dim = shape[1:]
    return model.new_empty_strided(shape, (second * third * dim, dim, second * dim, 1), dtype=dtype)


def _empty_results(
    arrays: Sequence[Tensor], code: Sequence[int], reals: Sequence[float], with_lse: bool = True
) -> list[Tensor]:
    q = arrays[0]
    shape, rows = result_shapes(code, q, arrays[2])
    out = _in_order_of(q, shape, torch.float32 if code[FLOAT_OUT] else q.dtype)
    return [out, q.new_empty(rows, dtype=torch.float32)] if with_lse else [out]


def _empty_gradients(
    arrays: Sequence[Tensor], code: Sequence[int], reals: Sequence[float], wanted: int
) -> list[Tensor]:
    return [
        _in_order_of(x, x.shape, x.dtype)
        if bit <= native.V
        else x.new_empty(x.shape, dtype=torch.float32)
        for bit, x in zip(gradient_bits(code), arrays, strict=False)
        if wanted & bit
    ]


def forward(
    arrays: Sequence[Tensor], code: Sequence[int], reals: Sequence[float], with_lse: bool = True
) -> list[Tensor]:
    results = _empty_results(arrays, code, reals, with_lse)
    native.run(native.FORWARD, native.packed(code, reals, [*arrays, *results], True))
    return results


def _backward(
    arrays: Sequence[Tensor], code: Sequence[int], reals: Sequence[float], wanted: int
) -> list[Tensor]:
    """After the program's own arrays come the output, `lse`, and the gradients by those."""
    gradients = _empty_gradients(arrays, code, reals, wanted)
    native.run(native.BACKWARD, native.packed(code, reals, [*arrays, *gradients], True), wanted)
    return gradients


def _empty_weights(
    arrays: Sequence[Tensor], code: Sequence[int], reals: Sequence[float], shape: Sequence[int]
) -> list[Tensor]:
    return [arrays[0].new_empty(shape, dtype=torch.float32)]


def _weights(
    arrays: Sequence[Tensor], code: Sequence[int], reals: Sequence[float], shape: Sequence[int]
) -> list[Tensor]:
    """After the program's own arrays comes `lse`."""
    results = _empty_weights(arrays, code, reals, shape)
    native.run(native.WEIGHTS, native.packed(code, reals, [*arrays, *results], True))
    return results


def _slice_by_slice(operator: Callable[..., list[Tensor]]) -> Callable[..., Any]:
    def rule(info: Any, in_dims: Any, arrays: list[Tensor], *rest: Any) -> Any:
        slices = []
        for index in range(info.batch_size):
            pairs = zip(arrays, in_dims[0], strict=True)
            slices.append(
                operator([x if dim is None else x.select(dim, index) for x, dim in pairs], *rest)
            )
        results = [torch.stack(parts) for parts in zip(*slices, strict=True)]
        return results, [0] * len(results)

    return rule


for _operator, _kernel, _fake in (
    (forward_operator, forward, _empty_results),
    (backward_operator, _backward, _empty_gradients),
    (weights_operator, _weights, _empty_weights),
):
    _library.impl(_operator, _kernel, "CPU")
    torch.library.register_fake(_operator, _fake, lib=_library)
    torch.library.register_vmap(_operator, _slice_by_slice(_operator), lib=_library)
