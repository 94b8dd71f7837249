"""A search for block sizes."""

import ctypes
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from .._core import native, numpy_frontend
from .._core.arguments import BlockSizes
from .._core.masks import Mask
from .._core.native import Array
from .._core.serialise import flag, real, serialise
from .frontends import eager_frontend_of

_double, _int = ctypes.c_double, ctypes.c_int64
_Report = ctypes.CFUNCTYPE(ctypes.c_bool, _double, _int, _int, _double, _double)


@dataclass(frozen=True)
class BlockTiming:
    """The median times of one candidate, in seconds. Backward's is 0 if it is not tuned."""

    blocks: BlockSizes
    forward: float
    backward: float


@dataclass(frozen=True)
class Tuning:
    """The fastest sizes, for `blocks` and `backward_blocks`. The first timing is automatic."""

    forward: BlockSizes
    backward: BlockSizes
    timings: list[BlockTiming]


def tune(
    q: Array,
    k: Array,
    v: Array,
    mask: Mask | Array = None,
    *,
    seconds: float = 5.0,
    backward: bool = True,
    q_sizes: Sequence[int] = (32, 64, 128, 256, 512, 1024),
    kv_sizes: Sequence[int] = (32, 64, 128, 256, 512),
    progress: Callable[[float, BlockTiming], None] | None = None,
    **options: Any,
) -> Tuning:
    """Times block sizes for about `seconds`, on a call with the arguments of `attention`.

    `progress` is called after each measurement, with the share of the time that is spent.
    """
    if "blocks" in options or "backward_blocks" in options:
        raise TypeError("flashway: tune chooses the blocks; give it q_sizes and kv_sizes")
    frontend = eager_frontend_of(q)
    call = serialise(frontend, q, k, v, mask, **options)
    call.code.append(int(flag("backward", backward)))
    call.integers("q_sizes", q_sizes, ".")
    call.integers("kv_sizes", kv_sizes, ".")
    timings: dict[BlockSizes, BlockTiming] = {}
    raised: list[BaseException] = []

    def report(spent: float, q_block: int, kv_block: int, *times: float) -> bool:
        try:
            blocks = BlockSizes(q_block, kv_block)
            timings[blocks] = BlockTiming(blocks, *times)
            if progress is not None:
                progress(spent, timings[blocks])
        except BaseException as error:  # noqa: BLE001  ctypes would print it and go on.
            raised.append(error)
        return not raised

    request = native.packed(call.code, call.reals, call.arrays, frontend is not numpy_frontend)
    status = native.library.flashway_python_tune(
        request, _double(real("seconds", seconds)), _Report(report)
    )
    if raised:
        raise raised[0]
    native.raise_for(status)
    found = list(timings.values())
    fastest_forward = min(found, key=lambda timing: timing.forward)
    fastest_backward = min(found, key=lambda timing: timing.backward)
    return Tuning(fastest_forward.blocks, fastest_backward.blocks, found)
