"""Counts of what ran on flashway, and of what did not."""

import sys
import time
from collections import Counter
from dataclasses import dataclass

from .locks import new_lock
from .native import library

_fallbacks: Counter[str] = Counter()
_lock = new_lock()


@dataclass(frozen=True)
class Stats:
    """Totals for this process."""

    calls: int
    """The forward and backward calls that reached the kernels, from compiled code too."""
    fallbacks: dict[str, int]
    """By reason, the calls that an adapter handed back. Compiled code counts when traced."""


def stats() -> Stats:
    """The counts so far. JAX runs ahead of its work, so wait for a result first."""
    with _lock:
        return Stats(library.calls(), dict(_fallbacks))


def count_fallback(reason: str) -> None:
    with _lock:
        _fallbacks[reason] += 1


def _wait_for_jax() -> None:
    jax = sys.modules.get("jax")
    if jax is not None and hasattr(jax, "live_arrays"):
        jax.block_until_ready(jax.live_arrays())


class Profile:
    """What all threads did during a `with` block. Its fields are set when the block ends."""

    def __init__(self) -> None:
        self.calls = 0
        """The forward and backward calls that reached the kernels."""
        self.fallbacks: dict[str, int] = {}
        """By reason, the calls that were handed back to a framework."""
        self.seconds = 0.0
        """The time that the block took."""
        self.attention_seconds = 0.0
        """The part of that time in which the kernels ran. Calls that were handed back add none."""

    @property
    def attention_share(self) -> float:
        return self.attention_seconds / self.seconds if self.seconds > 0 else 0.0

    def __enter__(self) -> "Profile":
        _wait_for_jax()
        self._start = stats(), time.perf_counter(), library.kernel_seconds()
        return self

    def __exit__(self, *exception: object) -> None:
        _wait_for_jax()
        (before, start, kernel_seconds), after = self._start, stats()
        self.attention_seconds = library.kernel_seconds() - kernel_seconds
        self.seconds = time.perf_counter() - start
        self.calls = after.calls - before.calls
        self.fallbacks = dict(Counter(after.fallbacks) - Counter(before.fallbacks))

    def __repr__(self) -> str:
        lines = [
            f"flashway: {self.calls} calls took {self.attention_seconds:.3g} s "
            f"of {self.seconds:.3g} s ({self.attention_share:.0%})"
        ]
        lines += (f"  {count} handed back: {reason}" for reason, count in self.fallbacks.items())
        return "\n".join(lines)


def profile() -> Profile:
    """For `with fw.profile() as p:`. Print `p` afterwards to see whether flashway helps."""
    return Profile()
