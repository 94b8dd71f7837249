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

library = ctypes.CDLL(str(Path(__file__).parents[1] / "_kernels.so"))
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


def packed(
    code: Sequence[int],
    reals: Sequence[float],
    arrays: Sequence[Array],
    torch_threads: bool = False,
) -> bytes:
    """`Header` in native/entries.cc, and what follows it. It borrows the arrays' memory."""
    words = [torch_threads, len(code), len(arrays), *code]
    for array in arrays:
        shape = array.shape
        if type(array) is np.ndarray:
            if not array.flags.aligned:
                raise ValueError("flashway: an array's elements are not aligned to their size")
            address = array.__array_interface__["data"][0]
            strides = [stride // array.itemsize for stride in array.strides]
        else:
            address, strides = array.data_ptr(), array.stride()
        words += (address, _type_codes[array.dtype], len(shape))
        words += shape
        words += strides
    try:
        return struct.pack(f"3d{len(words)}q", *reals, *words)
    except struct.error as error:
        raise ValueError(f"flashway: a size or an offset is no 64-bit integer: {error}") from None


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
