"""The table and the chart."""

from dataclasses import dataclass, field
from itertools import groupby
from pathlib import Path
from statistics import geometric_mean

import matplotlib as mpl
from matplotlib.figure import Figure

from cases import DENSE, Case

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
BACKWARD_PEERS = "Backward is timed against PyTorch's scaled_dot_product_attention alone"


@dataclass
class Row:
    """Each library's best GFLOP/s on a case, and the way that gave it."""

    case: Case
    rates: dict[str, float] = field(default_factory=dict)
    ways: dict[str, str] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)

    def cell(self, name: str) -> str:
        return f"{self.rates[name]:.0f}" if name in self.rates else "not timed"

    @property
    def kind(self) -> str:
        names = {"tensor": self.case.type, "reduced": "f32 reduced", "int8": "int8"}
        return f"{names[self.case.precision]} {self.case.direction}"

    @property
    def our_finest(self) -> str:
        return next(name for name in OUR_COLUMNS if name in self.rates)

    @property
    def best_peer(self) -> str:
        return max(self.rates.keys() - OUR_COLUMNS, key=self.rates.__getitem__)

    @property
    def lead(self) -> float:
        return self.rates[self.our_finest] / self.rates[self.best_peer]

    def __str__(self) -> str:
        rates = ", ".join(f"{name} {rate:.1f}" for name, rate in reversed(self.rates.items()))
        return f"{self.case.name} {self.kind}: {rates}"


def table(kind: str, rows: list[Row], libraries: list[str]) -> list[str]:
    names = [name for name in libraries if any(name in row.rates for row in rows)]
    heading = [kind, *names, "Lead", "The best peer's configuration"]
    lines = [heading, ["---"] + ["--:"] * (len(names) + 1) + ["---"]]
    for row in rows:
        rates = map(row.cell, names)
        lines.append([row.case.name, *rates, f"{row.lead:.2f}", row.ways[row.best_peer]])
    text = ["| " + " | ".join(line) + " |" for line in lines]
    leads = [row.lead for row in rows if row.case.name in {case.name for case in DENSE}]
    if leads:
        mean = geometric_mean(leads)
        text += ["", f"Geometric mean of the lead on {len(leads)} dense cases: {mean:.2f}."]
    if rows[0].case.direction == "backward":
        text += ["", f"{BACKWARD_PEERS}."]
    notes = [f"- Left out of {row.case.name}: {note}" for row in rows for note in row.notes]
    return [*text, "", *notes, ""] if notes else [*text, ""]


def draw_chart(kinds: dict[str, list[Row]], names: list[str], path: Path) -> None:
    figure = Figure(figsize=(10, 0.4 + 2.1 * len(kinds)), layout="constrained")
    panels = figure.subplots(len(kinds), squeeze=False)[:, 0]
    colours = dict(zip(names, COLOURS, strict=False))
    bars_by_name = {}
    for axes, (kind, rows) in zip(panels, kinds.items(), strict=True):
        shown = [name for name in names if any(name in row.rates for row in rows)]
        width = 0.84 / len(shown)
        for number, name in enumerate(shown):
            places = [place - 0.42 + (number + 0.5) * width for place in range(len(rows))]
            rates = [row.rates.get(name, 0) for row in rows]
            bars = bars_by_name[name] = axes.bar(places, rates, width, color=colours[name])
            if name == rows[0].our_finest:
                axes.bar_label(bars, [f"{row.lead:.1f}\u00d7" for row in rows], fontsize=9)
        axes.set_xticks(range(len(rows)), [row.case.name for row in rows])
        axes.set_ylabel(f"{kind}\nGFLOP/s")
        if rows[0].case.direction == "backward":
            axes.set_title(BACKWARD_PEERS, loc="left", fontsize=9)
        axes.margins(x=0.01, y=0.12)
        axes.spines[["top", "right"]].set_visible(False)
    legend = list(bars_by_name.values()), list(bars_by_name)
    figure.legend(*legend, loc="outside upper center", ncols=6, frameon=False, fontsize=9)
    with mpl.rc_context({"svg.fonttype": "none"}):
        figure.savefig(path, metadata=dict.fromkeys(("Creator", "Date", "Format", "Type")))


def write_report(rows: list[Row], versions: dict[str, str], threads: int, folder: Path) -> str:
    kinds = {kind: list(some) for kind, some in groupby(rows, lambda row: row.kind)}
    names = list(dict.fromkeys([*OUR_COLUMNS, *versions]))
    libraries = ", ".join(f"{name} {version}" for name, version in versions.items())
    lines = [f"GFLOP/s with {threads} threads: {libraries}.", ""]
    for kind, some in kinds.items():
        lines += table(kind, some, names)
    text = "\n".join(lines)
    (folder / "peers.md").write_text(text, encoding="utf-8")
    plain = {kind: [row for row in some if not row.case.pattern] for kind, some in kinds.items()}
    draw_chart(plain if all(plain.values()) else kinds, names, folder / "peers.svg")
    return text
