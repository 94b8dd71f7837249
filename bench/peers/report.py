"""The tables and the chart."""

from dataclasses import dataclass, field
from itertools import groupby
from pathlib import Path
from statistics import median

import matplotlib as mpl
from matplotlib.figure import Figure

from cases import DENSE, Case
from figures import Ratio, gain, mean_of, table

US = "flashway"
OUR_COLUMNS = (US, f"{US} int16", f"{US} bf16")
COLOURS = (
    "#0b5cad",
    "#3f8fdb",
    "#a9cdf0",
    "#d9822b",
    "#e8b984",
    "#a8442a",
    "#6f9e58",
    "#9a7fb8",
    "#8a8f98",
    "#3aa6a0",
    "#1f6b67",
)


@dataclass
class Row:
    """A case: for each library, its fastest way and the seconds that this took in each round."""

    case: Case
    seconds: dict[str, list[float]] = field(default_factory=dict)
    ways: dict[str, str] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)

    def rate(self, name: str) -> float:
        """GFLOP/s, or 0 for a library that did not run the case."""
        times = self.seconds.get(name)
        return self.case.operations() / median(times) / 1e9 if times else 0

    @property
    def kind(self) -> str:
        names = {"tensor": self.case.type, "reduced": "f32 reduced", "int8": "int8"}
        return f"{names[self.case.precision]} {self.case.direction}"

    @property
    def is_dense(self) -> bool:
        return self.case.name in {case.name for case in DENSE}

    @property
    def our_finest(self) -> str:
        return next(name for name in OUR_COLUMNS if name in self.seconds)

    @property
    def best_peer(self) -> str:
        return max(self.seconds.keys() - OUR_COLUMNS, key=self.rate)

    def gain(self, peer: str = "") -> Ratio:
        """By default, over the fastest peer."""
        return gain(self.seconds[peer or self.best_peer], self.seconds[self.our_finest])

    def __str__(self) -> str:
        rates = ", ".join(f"{name} {self.rate(name):.1f}" for name in reversed(self.seconds))
        return f"{self.case.name} {self.kind}: {rates}"


Kinds = dict[str, list[Row]]


def by_kind(rows: list[Row]) -> Kinds:
    return {kind: list(some) for kind, some in groupby(rows, lambda row: row.kind)}


def dense_gain(rows: list[Row], peer: str = "") -> Ratio | str:
    """Empty unless the peer ran the whole dense suite."""
    gains = [row.gain(peer) for row in rows if row.is_dense and (not peer or peer in row.seconds)]
    return mean_of(gains) if len(gains) == len(DENSE) else ""


def details(kinds: Kinds, libraries: list[str]) -> str:
    """Each library's speed, the way that won, and what was left out."""
    parts = []
    for kind, rows in kinds.items():
        names = [name for name in libraries if any(name in row.seconds for row in rows)]
        lines: list[list[str | Ratio]] = [
            [
                row.case.name,
                *(f"{row.rate(name):.0f}" if name in row.seconds else "" for name in names),
                row.ways[row.best_peer],
                row.gain(),
            ]
            for row in rows
        ]
        heading = ["Shape", *names, "The fastest peer's way", "Gain"]
        parts.append(table(f"GFLOP/s in {kind}.", heading, lines))
        parts += [f"Left out of {row.case.name}: {note}" for row in rows for note in row.notes]
    return "\n\n".join(parts)


def gains_by_shape(kinds: Kinds, conditions: str) -> str:
    """Backward has no column for the peer, since only PyTorch's builds have that pass."""
    shapes = list(dict.fromkeys(row.case.name for rows in kinds.values() for row in rows))
    columns: list[list[str | Ratio]] = [["Shape", *shapes, "**Dense suite**"]]
    for kind, rows in kinds.items():
        found = [next((row for row in rows if row.case.name == x), None) for x in shapes]
        columns.append([kind, *(row.gain() if row else "" for row in found), dense_gain(rows)])
        if rows[0].case.direction == "forward":
            columns.append(["Fastest peer", *(row.best_peer if row else "" for row in found), ""])
    heading, *lines = zip(*columns, strict=True)
    caption = f"flashway's gain over the fastest peer. {conditions}"
    return table(caption, list(map(str, heading)), lines)


def gains_by_peer(kinds: Kinds, versions: dict[str, str], conditions: str) -> str:
    titles = {name: f"{name} {version}" for name, version in versions.items() if name != US}
    lines: list[list[str | Ratio]] = [
        [title, *(dense_gain(rows, peer) for rows in kinds.values())]
        for peer, title in (titles | {"": "**The fastest on each shape**"}).items()
    ]
    caption = f"flashway's gain, as the geometric mean of six dense shapes. {conditions}"
    return table(caption, ["Over", *kinds], [line for line in lines if any(line[1:])])


def draw_chart(kinds: Kinds, names: list[str], conditions: str, path: Path) -> None:
    figure = Figure(figsize=(10, 0.7 + 2.1 * len(kinds)), layout="constrained")
    panels = figure.subplots(len(kinds), squeeze=False)[:, 0]
    colours = dict(zip(names, COLOURS, strict=False))
    bars_by_name = {}
    for axes, (kind, rows) in zip(panels, kinds.items(), strict=True):
        shown = [name for name in names if any(name in row.seconds for row in rows)]
        width = 0.84 / len(shown)
        for number, name in enumerate(shown):
            places = [place - 0.42 + (number + 0.5) * width for place in range(len(rows))]
            rates = [row.rate(name) for row in rows]
            bars = bars_by_name[name] = axes.bar(places, rates, width, color=colours[name])
            if name == rows[0].our_finest:
                axes.bar_label(bars, [f"{row.gain().value:.1f}\u00d7" for row in rows], fontsize=9)
        axes.set_xticks(range(len(rows)), [row.case.name for row in rows])
        axes.set_ylabel(f"{kind}\nGFLOP/s")
        axes.margins(x=0.01, y=0.12)
        axes.spines[["top", "right"]].set_visible(False)
    legend = list(bars_by_name.values()), list(bars_by_name)
    figure.legend(*legend, loc="outside upper center", ncols=8, frameon=False, fontsize=9)
    figure.supxlabel(f"The numbers are gains over the fastest peer. {conditions}", fontsize=9)
    with mpl.rc_context({"svg.fonttype": "none", "svg.hashsalt": ""}):
        undated = dict.fromkeys(("Creator", "Date", "Format", "Type"))
        figure.savefig(path, metadata=undated, bbox_inches="tight")
