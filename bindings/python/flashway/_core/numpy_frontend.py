"""The frontend for NumPy, on flashway's own threads. The tools use it for any array with values."""

import sys
from collections.abc import Callable
from numbers import Integral
from typing import Any

import numpy as np

from .call import SerialisedCall
from .codes import Step
from .native import Array, library
from .settings import has_float_out, result_shapes

SHARDS = False


def is_tensor(value: object) -> bool:
    return "torch" in sys.modules and isinstance(value, sys.modules["torch"].Tensor)


def settings() -> tuple[()]:
    return ()


def asarray(name: str, value: Any) -> Array:
    if is_tensor(value):
        raise TypeError(f"flashway: {name} is a PyTorch tensor, but q is not")
    return np.asarray(value)


def arange(count: int) -> Array:
    return np.arange(count)


def allocator(like: Array, shape: tuple[int, ...], in_float32: bool) -> Callable[[Array], Array]:
    dtype = np.float32 if in_float32 else like.dtype
    return lambda _: np.empty(shape, dtype)


def float32_precision() -> str:
    return "tensor"


def is_integer(value: Any) -> bool:
    return isinstance(value, Integral)


def autocast(q: Array, k: Array, v: Array) -> tuple[Array, Array, Array]:
    return q, k, v


def seed_words(seed: Any) -> Array:
    if seed is None:
        return np.random.randint(2**63, dtype=np.int64)
    return np.uint64(int(seed) % 2**64) if isinstance(seed, Integral) else seed


def forward_for(call: SerialisedCall, return_lse: bool) -> Callable[..., Any]:
    code, reals, (q, _, v, *_) = call.code, call.reals, call.arrays
    shape, rows = result_shapes(code, q, v)
    dtype = np.float32 if has_float_out(code) else q.dtype

    def forward(*arrays: Array) -> tuple[Array, Array]:
        out = np.empty(shape, dtype)
        results = (out, np.empty(rows, np.float32)) if return_lse else (out,)
        library.run(Step.FORWARD, code, reals, arrays + results, 0)
        return out, results[-1]

    return forward


def filled(step: int, call: SerialisedCall, result: Array) -> Array:
    """Runs a step that has one result."""
    library.run(step, call.code, call.reals, [*call.arrays, result], 0)
    return result


def result_of(step: int, call: SerialisedCall, shape: tuple[int, ...]) -> Array:
    return filled(step, call, np.empty(shape, np.int32 if step == Step.TOP_KEYS else np.float32))
