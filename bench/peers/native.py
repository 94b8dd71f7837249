"""Calls a C++ library through the interface in peer.h."""

import ctypes
import weakref
from collections.abc import Callable
from pathlib import Path

from cases import SIZES, WINDOW, Array, Case

BUILD = Path(__file__).parents[2] / "build" / "release" / "bench" / "peers"

SETTINGS = ("bf16", "causal", "window", "backward", "threads", "precision")
ARRAYS = ("q", "k", "v", "out", "d_out", "d_q", "d_k", "d_v", "segment_ids", "additive_mask")
PRECISIONS = ("tensor", "int16", "bf16", "int8")
FOR_PATTERNS = ("lists", "table", "weights")


class Problem(ctypes.Structure):
    _fields_ = (
        *((name, ctypes.c_int64) for name in SIZES + SETTINGS),
        *((name, ctypes.c_void_p) for name in ARRAYS + FOR_PATTERNS),
        ("pattern", ctypes.c_char_p),
    )


class Library:
    def __init__(self, name: str) -> None:
        self.functions = ctypes.CDLL(str(BUILD / f"lib{name}_peer.so"))
        self.functions.peer_version.restype = ctypes.c_char_p
        self.functions.peer_prepare.restype = ctypes.c_void_p

    def version(self) -> str:
        return str(self.functions.peer_version().decode())

    def prepare(
        self, case: Case, threads: int, arrays: dict[str, Array], precision: str = "tensor"
    ) -> Callable[[], object]:
        problem = Problem(
            *(getattr(case, name) for name in SIZES),
            bf16=case.type == "bf16",
            causal=case.mask != "none",
            window=WINDOW if case.mask == "window" else 0,
            backward=case.direction == "backward",
            threads=threads,
            precision=PRECISIONS.index(precision),
            pattern=case.pattern.encode(),
            **{name: array.ctypes.data for name, array in arrays.items()},
        )
        error = ctypes.create_string_buffer(256)
        call = ctypes.c_void_p(self.functions.peer_prepare(ctypes.byref(problem), error))
        if not call:
            raise RuntimeError(error.value.decode())

        def run(_alive: object = arrays) -> None:
            self.functions.peer_run(call)

        weakref.finalize(run, self.functions.peer_release, call)
        return run
