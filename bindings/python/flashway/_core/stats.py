"""Counts of what ran on flashway, and of what did not."""

import threading
from collections import Counter
from dataclasses import dataclass

from .native import library

_fallbacks: Counter[str] = Counter()
_lock = threading.Lock()


@dataclass(frozen=True)
class Stats:
    """Totals for this process."""

    calls: int
    """The forward and backward calls that reached the kernels, from compiled code too."""
    fallbacks: dict[str, int]
    """By reason, the calls that an `activate()` handed back. Compiled code counts when traced."""


def stats() -> Stats:
    """The counts so far. JAX runs ahead of its work, so wait for a result first."""
    with _lock:
        return Stats(library.flashway_python_calls(), dict(_fallbacks))


def count_fallback(reason: str) -> None:
    with _lock:
        _fallbacks[reason] += 1
