"""The frontend for NumPy, on flashway's own threads. The tools use it for any array with values."""

import sys
from numbers import Integral
from typing import Any

import numpy as np

from . import _native
from ._native import Array
from ._program import FLOAT_OUT, Program, result_shapes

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


def is_integer(value: Any) -> bool:
    return isinstance(value, Integral)


def autocast(q: Array, k: Array, v: Array) -> tuple[Array, Array, Array]:
    return q, k, v


def seed_words(seed: Any) -> Array:
    if seed is None:
        return np.random.randint(2**63, dtype=np.int64)
    return np.uint64(int(seed) % 2**64) if isinstance(seed, Integral) else seed


def attend(program: Program, return_lse: bool) -> tuple[Array, Array]:
    q, _, v = program.arrays[:3]
    shape, rows = result_shapes(program.code, q, v)
    out = empty(q, shape, bool(program.code[FLOAT_OUT]))
    results = [out, empty(q, rows, True)] if return_lse else [out]
    _native.run(
        _native.FORWARD, _native.packed(program.code, program.reals, program.arrays + results)
    )
    return out, results[-1]


def weigh(program: Program, shape: tuple[int, ...]) -> Array:
    result = np.empty(shape, np.float32)
    request = _native.packed(program.code, program.reals, [*program.arrays, result])
    _native.run(_native.WEIGHTS, request)
    return result
