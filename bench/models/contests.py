"""Times two ways to do one thing."""

import math
import time
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from statistics import median

import numpy as np
from numpy.typing import NDArray

import flashway as fw
from figures import Ratio, gain, milliseconds

Way = Callable[[], NDArray[np.float32]]


@dataclass
class Contest:
    """Each way returns its result, which must agree with the others'."""

    theirs: Way
    ours: Way
    repeats: int = 1
    """How many times each does its work."""
    remark: Callable[[], str] = str
    """Measures what the table has no column for."""
    around_ours: Callable[[], AbstractContextManager[object]] = nullcontext
    """What is in force during each of our turns. Entering and leaving it are not timed."""


def one_round(contest: Contest) -> tuple[list[float], list[NDArray[np.float32]]]:
    """Each way's best time, and its result. Quick ways take turns until a second is over."""
    ways = ((contest.theirs, nullcontext), (contest.ours, contest.around_ours))
    best = [math.inf] * len(ways)
    deadline = time.perf_counter() + 1
    while True:
        results = []
        for number, (way, around) in enumerate(ways):
            with around():
                start = time.perf_counter()
                results.append(way())
                best[number] = min(best[number], time.perf_counter() - start)
        if time.perf_counter() > deadline:
            return best, results


def measure(contest: Contest, rounds: int, tolerance: float) -> list[str | Ratio]:
    """Their milliseconds, ours and the gain."""
    before = fw.stats()
    _, (want, got) = one_round(contest)  # This one also compiles, so its times do not count.
    error = np.linalg.norm(got - want) / np.linalg.norm(want)
    if not error < tolerance:
        raise RuntimeError(f"the results differ by {error:.1e} of their norm")
    theirs, ours = zip(*(one_round(contest)[0] for _ in range(rounds)), strict=True)
    if fw.stats().calls == before.calls or fw.stats().fallbacks != before.fallbacks:
        raise RuntimeError(f"the calls did not all reach flashway: {fw.stats()}")
    times = (milliseconds(1000 * median(x) / contest.repeats) for x in (theirs, ours))
    return [*times, gain(theirs, ours)]
