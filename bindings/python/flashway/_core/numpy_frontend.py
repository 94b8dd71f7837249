"""The frontend for NumPy, on flashway's own threads. The tools use it for any array with values."""

import sys
from numbers import Integral
from typing import Any

import numpy as np

from . import native
from .call import SerialisedCall
from .codes import Step
from .native import Array
from .settings import has_float_out, result_shapes

SHARDS = False


def is_tensor(value: object) -> bool:
    return "torch" in sys.modules and isinstance(value, sys.modules["torch"].Tensor)


def asarray(name: str, value: Any) -> Array:
    if is_tensor(value):
        raise TypeError(f"flashway: {name} is a PyTorch tensor, but q is not")
    return np.asarray(value)


def arange(count: int) -> Array:
    return np.arange(count)


def empty(like: Array, shape: tuple[int, ...], in_float32: bool) -> Array:
    return np.empty(shape, np.float32 if in_float32 else like.dtype)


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


def attend(call: SerialisedCall, return_lse: bool) -> tuple[Array, Array]:
    q, _, v = call.arrays[:3]
    shape, rows = result_shapes(call.code, q, v)
    out = empty(q, shape, has_float_out(call.code))
    results = [out, empty(q, rows, True)] if return_lse else [out]
    native.run(Step.FORWARD, native.packed(call.code, call.reals, call.arrays + results))
    return out, results[-1]


def filled(step: int, call: SerialisedCall, result: Array) -> Array:
    """Runs a step that has one result."""
    native.run(step, native.packed(call.code, call.reals, [*call.arrays, result]))
    return result


def weights(call: SerialisedCall, shape: tuple[int, ...]) -> Array:
    return filled(Step.WEIGHTS, call, np.empty(shape, np.float32))


def top_keys(call: SerialisedCall, shape: tuple[int, ...]) -> Array:
    return filled(Step.TOP_KEYS, call, np.empty(shape, np.int32))


def key_scores(call: SerialisedCall, shape: tuple[int, ...]) -> Array:
    return filled(Step.KEY_SCORES, call, np.empty(shape, np.float32))
