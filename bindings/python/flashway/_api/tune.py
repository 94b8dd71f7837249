"""A search for block sizes."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from .._core.arguments import BlockSizes
from .._core.masks import Mask
from .._core.native import Array, library
from .._core.serialise import flag, real, serialise
from .frontends import eager_frontend_of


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
    call = serialise(eager_frontend_of(q), q, k, v, mask, **options)
    sizes = call.integers("q_sizes", q_sizes, "."), call.integers("kv_sizes", kv_sizes, ".")
    timings: dict[BlockSizes, BlockTiming] = {}

    def report(spent: float, q_block: int, kv_block: int, *times: float) -> None:
        blocks = BlockSizes(q_block, kv_block)
        timings[blocks] = BlockTiming(blocks, *times)
        if progress is not None:
            progress(spent, timings[blocks])

    search = real("seconds", seconds), flag("backward", backward), *sizes
    library.tune(call.code, call.reals, call.arrays, *search, report)
    found = list(timings.values())
    fastest_forward = min(found, key=lambda timing: timing.forward)
    fastest_backward = min(found, key=lambda timing: timing.backward)
    return Tuning(fastest_forward.blocks, fastest_backward.blocks, found)
