"""The one method behind every timed figure, and how a table gets into the manual.

In a round, each side takes one turn. A figure is the median of the rounds' ratios.
"""

import argparse
import os
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import geometric_mean, median

ROOT = Path(__file__).resolve().parents[1]
THREADS = len(os.sched_getaffinity(0))


@dataclass(frozen=True)
class Ratio:
    value: float
    rounds: Sequence[float]

    @property
    def spread(self) -> float:
        """How far the furthest round is from the value, as a share of that."""
        return max(abs(ratio / self.value - 1) for ratio in self.rounds)

    def __str__(self) -> str:
        return f"{self.value:.2f}" if self.value < 10 else f"{self.value:.0f}"


def median_of(rounds: Sequence[float]) -> Ratio:
    return Ratio(median(rounds), rounds)


def gain(their_times: Sequence[float], our_times: Sequence[float]) -> Ratio:
    return median_of([a / b for a, b in zip(their_times, our_times, strict=True)])


def mean_of(ratios: Sequence[Ratio]) -> Ratio:
    """The geometric mean of the values. One of whole rounds would keep every stalled turn."""
    rounds = zip(*(ratio.rounds for ratio in ratios), strict=True)
    return Ratio(geometric_mean(ratio.value for ratio in ratios), [*map(geometric_mean, rounds)])


def milliseconds(number: float) -> str:
    """With three significant digits."""
    return f"{float(f'{number:.3g}'):,g}"


def table(caption: str, heading: Sequence[str], rows: Sequence[Sequence[str | Ratio]]) -> str:
    """Markdown. Where there are ratios, a last column has the widest spread in each row."""
    spreads = [[x.spread for x in row if isinstance(x, Ratio)] for row in rows]
    lines = [[str(cell) for cell in row] for row in rows]
    if any(spreads):
        heading = [*heading, "Spread"]
        for line, some in zip(lines, spreads, strict=True):
            line.append(f"±{max(some):.0%}" if some else "")
    is_number = re.compile(r"[-±\d.,%]*").fullmatch
    rule = "|".join("--:" if all(map(is_number, x)) else "---" for x in zip(*lines, strict=True))
    head, *body = (f"| {' | '.join(line)} |" for line in (heading, *lines))
    return "\n".join([caption, "", head, f"|{rule}|", *body])


def parse_arguments(parser: argparse.ArgumentParser, *free: str) -> argparse.Namespace:
    """Adds --publish, which fixes the method: it takes no options but the `free` ones."""
    parser.add_argument(
        "--publish", metavar="CPU", help='write the manual\'s table, and name the CPU, as "Zen 4"'
    )
    arguments = parser.parse_args()
    for name, value in vars(arguments).items():
        if (
            arguments.publish
            and name not in ("publish", *free)
            and value != parser.get_default(name)
        ):
            parser.error(f"--publish has a fixed method, so it takes no --{name}")
    if getattr(arguments, "rounds", 1) < 1:
        parser.error("--rounds must be 1 or more")
    return arguments


def instruction_set(target: str) -> str:
    """The usual name for one of Highway's targets."""
    return "AVX-512" if target.startswith("AVX3") else target


def machine(cpu: str | None) -> str:
    return f"a {cpu}" if cpu else "this machine"


def conditions(cpu: str | None, rounds: int, target: str = "") -> str:
    """The end of a caption."""
    instructions = f", with {instruction_set(target)}" if target else ""
    return f"{THREADS} threads of {machine(cpu)}{instructions}; {rounds} rounds."


def publish(name: str, text: str, page: str = "docs/performance.md") -> None:
    """Replaces what a page has between <!--NAME--> and <!--/NAME-->."""
    path, first, last = ROOT / page, f"<!--{name}-->", f"<!--/{name}-->"
    before, _, rest = path.read_text(encoding="utf-8").partition(first)
    _, found, after = rest.partition(last)
    if not found:
        raise SystemExit(f"{page} has no place for this table: add the lines {first} and {last}")
    path.write_text(f"{before}{first}\n{text}\n{last}{after}", encoding="utf-8")
