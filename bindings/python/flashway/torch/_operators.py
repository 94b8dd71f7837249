"""The operators in `torch.ops.flashway`, which run on PyTorch's threads.

Each takes the arrays, the code and the reals of a serialised call. Exported programs hold those, so
the schemas below are a stored format, as _core/codes.py is. _autograd.py adds the derivatives.
"""

import os
from collections.abc import Callable, Sequence
from typing import Any, cast

import torch
from torch import Tensor
from torch.utils.flop_counter import register_flop_formula

from .._core import native
from .._core.call import SerialisedCall
from .._core.codes import Field, Precision, Step, Wanted
from .._core.settings import gradient_bits, has_float_out, result_shapes, settings_of
from .._core.upgrade import current
from . import _private

native.library.use_torch(Tensor, torch.nn.Parameter, Tensor.__dlpack_c_exchange_api__)
native.library.set_torch_threads(*_private.thread_pool_functions())
# OpenMP's threads do not survive a fork, and it would wait for them for ever.
os.register_at_fork(after_in_child=lambda: native.library.set_torch_threads(0, 0))

FLOAT_TYPES = (torch.float32, torch.bfloat16, torch.float16)

library = torch.library.Library("flashway", "DEF")

Code = Sequence[int]
Reals = Sequence[float]
BY_STEP: dict[int, Any] = {}


def run(step: int, code: Code, reals: Reals, arrays: Sequence[Tensor], wanted: int = 0) -> None:
    code = current(code)
    if len(code) > 1 and code[1] == Field.PRECISION_WHEN_RUN:
        precision = Precision.BF16 if _private.allows_bf16() else Precision.TENSOR
        code = [code[0], Field.PRECISION, precision, *code[3:]]
    native.library.run(step, code, reals, arrays, wanted)


def allocator(like: Tensor, shape: Code, dtype: torch.dtype, strides: Code) -> Callable[..., Any]:
    """As `EagerFrontend.allocator`. `empty_like` is the quickest of PyTorch's ways."""
    if (shape, dtype, strides) == (like.shape, like.dtype, like.stride()):
        return cast(Callable[..., Any], torch.empty_like)
    return lambda x: x.new_empty_strided(shape, strides, dtype=dtype)


def _strides_in_order_of(model: Tensor, shape: Sequence[int]) -> tuple[int, ...]:
    """Heads and tokens lie in memory as the model's do, so that undoing a transpose is free."""
    strides, (_, second, third, dim) = model.stride(), shape
    if strides[1] >= strides[2] or second == 1 or third == 1:
        return second * third * dim, third * dim, dim, 1
    return second * third * dim, dim, second * dim, 1


def _empty_in_order_of(model: Tensor, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    return model.new_empty_strided(shape, _strides_in_order_of(model, shape), dtype=dtype)


def _empty_results(arrays: Sequence[Tensor], code: Code, reals: Reals) -> list[Tensor]:
    q = arrays[0]
    shape, rows = result_shapes(code, q, arrays[2])
    out = _empty_in_order_of(q, shape, torch.float32 if has_float_out(code) else q.dtype)
    return [out, q.new_empty(rows, dtype=torch.float32)]


def _empty_gradients(arrays: Sequence[Tensor], code: Code, _: Reals, wanted: int) -> list[Tensor]:
    return [
        _empty_in_order_of(x, x.shape, x.dtype)
        if bit <= Wanted.D_V
        else x.new_empty(x.shape, dtype=torch.float32)
        for bit, x in zip(gradient_bits(code), arrays, strict=False)
        if wanted & bit
    ]


def _empty_of(*dtypes: torch.dtype) -> Callable[..., list[Tensor]]:
    return lambda arrays, _code, _, shape: [arrays[0].new_empty(shape, dtype=x) for x in dtypes]


def _define(name: str, more_arguments: str, step: int, empty: Callable[..., list[Tensor]]) -> Any:
    def kernel(arrays: Sequence[Tensor], code: Code, reals: Reals, *more: Any) -> list[Tensor]:
        results = empty(arrays, code, reals, *more)
        run(step, code, reals, [*arrays, *results], more[0] if step == Step.BACKWARD else 0)
        return results

    library.define(
        f"{name}(Tensor[] arrays, SymInt[] code, float[] reals{more_arguments}) -> Tensor[]",
        tags=(torch.Tag.needs_exact_strides, torch.Tag.pt2_compliant_tag),
    )
    library.impl(name, kernel, "CPU")
    torch.library.register_fake(f"flashway::{name}", empty, lib=library)
    return BY_STEP.setdefault(step, getattr(torch.ops.flashway, name).default)


_SHAPE = ", SymInt[] shape"
forward_operator = _define("attention", "", Step.FORWARD, _empty_results)
backward_operator = _define("attention_backward", ", int wanted", Step.BACKWARD, _empty_gradients)
"""After the call's own arrays come the output, `lse`, and the gradients by those."""
weights_operator = _define("weights", _SHAPE, Step.WEIGHTS, _empty_of(torch.float32))
"""After the call's own arrays comes `lse`."""
pairs_operator = _define("pairs", _SHAPE, Step.PAIRS, _empty_of(torch.float32, torch.int32))
"""After the call's own arrays comes the first query of a chunk: see _core/unfused.py."""
top_keys_operator = _define("top_keys", _SHAPE, Step.TOP_KEYS, _empty_of(torch.int32))
key_scores_operator = _define("key_scores", _SHAPE, Step.KEY_SCORES, _empty_of(torch.float32))


def eager_forward(
    call: SerialisedCall, with_lse: bool, strides: tuple[int, ...] | None
) -> Callable[..., tuple[Tensor, Tensor]]:
    """`forward_operator` without the dispatcher, for arrays like the call's."""
    code, reals, (q, _, v, *_) = call.code, call.reals, call.arrays
    shape, rows = result_shapes(code, q, v)
    dtype = torch.float32 if has_float_out(code) else q.dtype
    new_out = allocator(q, shape, dtype, strides or _strides_in_order_of(q, shape))
    new_lse = allocator(q, rows, torch.float32, (rows[1] * rows[2], rows[2], 1))

    def forward(*arrays: Tensor) -> tuple[Tensor, Tensor]:
        out = new_out(arrays[0])
        results = (out, new_lse(out)) if with_lse else (out,)
        native.library.run(Step.FORWARD, code, reals, arrays + results, 0)
        return out, results[-1]

    return forward


def eager_backward(
    call: tuple[Sequence[Tensor], Code, Reals],
    wanted: int,
    gradients: Sequence[Tensor] | None = None,
) -> Callable[..., list[Tensor]]:
    """`backward_operator` likewise. Its results lie as `gradients` do, if those are given."""
    arrays, code, reals = call
    places = [place for place, bit in enumerate(gradient_bits(code)) if wanted & bit]
    allocators = [
        (place, allocator(arrays[place], x.shape, x.dtype, x.stride()))
        for place, x in zip(places, gradients or _empty_gradients(*call, wanted), strict=True)
    ]

    def backward(arrays: list[Tensor], *_: Any) -> list[Tensor]:
        results = [new(arrays[place]) for place, new in allocators]
        run(Step.BACKWARD, code, reals, arrays + results, wanted)
        return results

    return backward


def slice_by_slice(
    function: Callable[[list[Tensor]], Sequence[Tensor]],
    count: int,
    arrays: Sequence[Tensor],
    dims: Sequence[int | None],
) -> list[Tensor]:
    """The results of `function` under vmap, with the mapped axis first."""
    if count == 0:  # One slice of zeros tells the shapes.
        zeros = [
            x if dim is None else x.new_zeros(x.shape[:dim] + x.shape[dim + 1 :])
            for x, dim in zip(arrays, dims, strict=True)
        ]
        return [x[None][:0] for x in function(zeros)]
    slices = [
        function(
            [x if dim is None else x.select(dim, i) for x, dim in zip(arrays, dims, strict=True)]
        )
        for i in range(count)
    ]
    return [torch.stack(parts) for parts in zip(*slices, strict=True)]


def _vmap_rule(operator: Callable[..., list[Tensor]]) -> Callable[..., Any]:
    def rule(info: Any, in_dims: Any, arrays: list[Tensor], *rest: Any) -> Any:
        results = slice_by_slice(lambda x: operator(x, *rest), info.batch_size, arrays, in_dims[0])
        return results, [0] * len(results)

    return rule


torch.library.register_vmap(pairs_operator, _vmap_rule(pairs_operator), lib=library)


def _flop_formula(products_over_dim: int, products_over_v_dim: int) -> Callable[..., int]:
    """Counts hidden pairs too, as PyTorch does for its own attention."""

    def flops(shapes: Sequence[Sequence[int]], code: Code, reals: Reals, *_: Any, **__: Any) -> int:
        q, k, v = shapes[:3]
        keys = k[2 if settings_of(code, reals).heads_first else 1]
        channels = products_over_dim * q[3] + products_over_v_dim * v[3]
        return 2 * q[0] * q[1] * q[2] * keys * channels

    return flops


register_flop_formula(torch.ops.flashway.attention)(_flop_formula(1, 1))
register_flop_formula(torch.ops.flashway.attention_backward)(_flop_formula(3, 2))
register_flop_formula(torch.ops.flashway.weights)(_flop_formula(1, 0))
register_flop_formula(torch.ops.flashway.top_keys)(_flop_formula(1, 0))
register_flop_formula(torch.ops.flashway.key_scores)(_flop_formula(1, 0))
