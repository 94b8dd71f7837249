"""The shared library, and how a call is packed for it. ctypes releases the GIL for each call."""

import ctypes
import struct
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from .codes import ArrayType, by_name

Array = Any
"""A NumPy array, a PyTorch tensor or a JAX array."""

_TYPES = {**by_name(ArrayType), "bool": ArrayType.BOOLEAN}


class CacheFull(RuntimeError):  # noqa: N818  It is C++'s name.
    """A `PagedCache` has too few free pages. Nothing has changed."""


_ERRORS = {1: ValueError, 2: MemoryError, 3: RuntimeError, 4: CacheFull}

_PATH = str(Path(__file__).parents[1] / "_kernels.so")
library = ctypes.CDLL(_PATH)
# It takes a lock that a cache shares with its copies, so it keeps the GIL to keep a fork away.
free_cache = ctypes.PyDLL(_PATH).flashway_cache_free
library.flashway_python_error.restype = ctypes.c_char_p
library.flashway_python_target.restype = ctypes.c_char_p
library.flashway_python_version.restype = ctypes.c_char_p
library.flashway_python_calls.restype = ctypes.c_int64
library.flashway_python_kernel_seconds.restype = ctypes.c_double


def type_name(dtype: object) -> str:
    """The same for every framework, such as "bfloat16"."""
    return str(dtype).removeprefix("torch.")


class _TypeCodes(dict[object, int]):
    def __missing__(self, dtype: object) -> int:
        if type_name(dtype) not in _TYPES:
            raise TypeError(f"flashway: an array has the type {dtype}, which flashway cannot read")
        self[dtype] = _TYPES[type_name(dtype)]
        return self[dtype]


_type_codes = _TypeCodes()


_describe_four_axes = struct.Struct("11q").pack


def header(
    code: Sequence[int], reals: Sequence[float], arrays: int, torch_threads: bool = False
) -> bytes:
    """`Header` in native/entries.cc, and the code. The descriptions of the arrays follow it."""
    try:
        return struct.pack(f"3d{3 + len(code)}q", *reals, torch_threads, len(code), arrays, *code)
    except struct.error as error:
        raise ValueError(f"flashway: a size or an offset is no 64-bit integer: {error}") from None


def _described(address: int, dtype: object, shape: Sequence[int], strides: Sequence[int]) -> bytes:
    rank = len(shape)
    return struct.pack(f"{3 + 2 * rank}q", address, _type_codes[dtype], rank, *shape, *strides)


def described_array(array: Array) -> bytes:
    """For a NumPy array, whose memory it borrows."""
    if not array.flags.aligned:
        raise ValueError("flashway: an array's elements are not aligned to their size")
    strides = [stride // array.itemsize for stride in array.strides]
    return _described(array.__array_interface__["data"][0], array.dtype, array.shape, strides)


def described_tensors(*tensors: Array) -> bytes:
    """The same for PyTorch's tensors."""
    found = b""
    for x in tensors:
        shape = x.shape
        if len(shape) == 4:  # Unpacking by name is the fastest, and a small call shows that.
            a, b, c, d = shape
            e, f, g, h = x.stride()
            found += _describe_four_axes(
                x.data_ptr(), _type_codes[x.dtype], 4, a, b, c, d, e, f, g, h
            )
        else:
            found += _described(x.data_ptr(), x.dtype, shape, x.stride())
    return found


def packed(
    code: Sequence[int],
    reals: Sequence[float],
    arrays: Sequence[Array],
    torch_threads: bool = False,
) -> bytes:
    """A whole request. It borrows the arrays' memory."""
    parts = [described_array(x) if type(x) is np.ndarray else described_tensors(x) for x in arrays]
    return header(code, reals, len(arrays), torch_threads) + b"".join(parts)


def raise_for(status: int) -> None:
    if status:
        raise _ERRORS[status](library.flashway_python_error().decode())


def run(step: int, request: bytes, wanted: int = 0) -> None:
    raise_for(library.flashway_python_run(request, step, wanted))


def version() -> str:
    return str(library.flashway_python_version().decode())


def active_target() -> str:
    """The name of the instruction set that calls run on, such as "AVX2"."""
    return str(library.flashway_python_target().decode())
