"""Times two ways to do one thing."""

import math
import time
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

import flashway as fw

Way = Callable[[], NDArray[np.float32]]


@dataclass
class Contest:
    """Each way returns its result, which must agree with the others'."""

    theirs: Way
    ours: Way
    repeats: int = 1
    """How many times each does its work."""
    remark: Callable[[float], str] = lambda _: ""
    """Takes our time."""
    around_ours: Callable[[], AbstractContextManager[object]] = nullcontext
    """What is in force during each of our turns. Entering and leaving it are not timed."""


def best_times(contest: Contest, rounds: int) -> tuple[list[float], list[NDArray[np.float32]]]:
    """The ways take turns, for at least this many rounds and two seconds."""
    ways = ((contest.theirs, nullcontext), (contest.ours, contest.around_ours))
    best = [math.inf] * len(ways)
    results: list[NDArray[np.float32]] = []
    deadline = time.perf_counter() + 2
    while rounds > 0 or time.perf_counter() < deadline:
        rounds, results = rounds - 1, []
        for number, (way, around) in enumerate(ways):
            with around():
                start = time.perf_counter()
                results.append(way())
                best[number] = min(best[number], time.perf_counter() - start)
    return best, results


def measure(contest: Contest, rounds: int, tolerance: float) -> str:
    """The cells of a row: their time, ours, the gain and the remark."""
    before = fw.stats()
    (theirs, ours), (want, got) = best_times(contest, rounds)
    if fw.stats().calls == before.calls or fw.stats().fallbacks != before.fallbacks:
        raise RuntimeError(f"the calls did not all reach flashway: {fw.stats()}")
    error = np.linalg.norm(got - want) / np.linalg.norm(want)
    if not error < tolerance:
        raise RuntimeError(f"the results differ by {error:.1e} of their norm")
    times = " | ".join(f"{1000 * x / contest.repeats:.4g}" for x in (theirs, ours))
    return f"{times} | {theirs / ours:.2f} | {contest.remark(ours)}"
