"""Counts of what ran on flashway, and of what did not."""

import contextlib
import importlib
import sys
import time
from collections import Counter
from dataclasses import dataclass

from .locks import new_lock
from .native import library
from .switch import switches_on_since

_fallbacks: Counter[str] = Counter()
_sdpa = {"calls": 0, "seconds": 0.0}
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


def count_sdpa(seconds: float) -> None:
    with _lock:
        _sdpa["calls"] += 1
        _sdpa["seconds"] += seconds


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
        self.sdpa_calls = 0
        """The calls of PyTorch's own attention on the CPU, while PyTorch's switch was off."""
        self.sdpa_seconds = 0.0
        self.switches: list[str] = []
        """The frameworks whose switch was on at some time in the block."""

    @property
    def attention_share(self) -> float:
        return self.attention_seconds / self.seconds if self.seconds > 0 else 0.0

    def __enter__(self) -> "Profile":
        _wait_for_jax()
        self._timing = contextlib.ExitStack()
        if sys.modules.get("torch"):
            with contextlib.suppress(ImportError):  # A NumPy program may hold too old a PyTorch.
                timer = importlib.import_module("flashway.torch._timer").timer
                self._timing.enter_context(timer.turn_on())
        self._start = stats(), time.perf_counter(), library.kernel_seconds()
        self._sdpa_before = _sdpa.copy()
        return self

    def __exit__(self, *exception: object) -> None:
        self._timing.close()
        _wait_for_jax()
        (before, start, kernel_seconds), after = self._start, stats()
        self.attention_seconds = library.kernel_seconds() - kernel_seconds
        self.seconds = time.perf_counter() - start
        self.calls = after.calls - before.calls
        self.fallbacks = dict(Counter(after.fallbacks) - Counter(before.fallbacks))
        self.sdpa_calls = int(_sdpa["calls"] - self._sdpa_before["calls"])
        self.sdpa_seconds = _sdpa["seconds"] - self._sdpa_before["seconds"]
        self.switches = switches_on_since(start)

    def __repr__(self) -> str:
        lines = [
            f"flashway: {self.calls} calls took {self.attention_seconds:.3g} s "
            f"of {self.seconds:.3g} s ({self.attention_share:.0%})"
        ]
        lines += (f"  {count} handed back: {reason}" for reason, count in self.fallbacks.items())
        if self.sdpa_calls:
            lines.append(
                f"  {self.sdpa_calls} calls of PyTorch's own attention took "
                f"{self.sdpa_seconds:.3g} s ({self.sdpa_seconds / self.seconds:.0%}). "
                "Its switch was off: try flashway.torch.activate()."
            )
        elif not (self.calls or self.fallbacks):
            on = " and ".join(self.switches)
            own = f"  The switch for {on} was on: the model does its own attention, or has none."
            lines.append(own if on else "  No switch was on, and PyTorch's SDPA was not called.")
        return "\n".join(lines)


def profile() -> Profile:
    """For `with fw.profile() as p:`. Print `p` afterwards to see whether flashway helps."""
    return Profile()
