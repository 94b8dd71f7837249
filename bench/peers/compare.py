"""Times flashway and its peers in turns, checks that they agree, and writes a table and a chart."""

import argparse
import json
import os
import re
import shutil
import signal
import subprocess
import sys
import tempfile
from collections.abc import Iterable
from contextlib import ExitStack, closing, suppress
from dataclasses import asdict, dataclass, field, replace
from itertools import groupby
from pathlib import Path
from statistics import median
from typing import Any

import numpy as np

import report
from cases import DENSE, OTHERS, PATTERNS, Case
from figures import ROOT, THREADS, conditions, instruction_set, parse_arguments, publish
from report import Row


@dataclass
class Library:
    name: str
    environment: str  # The folder in .deps that has its Python.
    module: str
    # Whether it is also given masked cases in pieces. The others skip what any mask hides.
    in_pieces: bool = True
    # The cases that it runs. "reduced" is for one with a setting that rounds floats further.
    precisions: tuple[str, ...] = ("tensor",)
    variables: tuple[str, ...] = ()  # They are set to 1.


MAY_ROUND = ("tensor", "reduced")
LIBRARIES = (
    Library("flashway", "peers", "flashway_ways", in_pieces=False),
    Library("PyTorch", "peers", "torch_ways", precisions=MAY_ROUND),
    Library("PyTorch OpenBLAS", "torch-openblas", "torch_ways"),
    Library("FlexAttention", "peers", "flex_ways", in_pieces=False),
    Library("ONNX Runtime", "peers", "onnx_ways"),
    Library("oneDNN", "onednn", "onednn_ways", precisions=MAY_ROUND),
    Library("OpenVINO", "peers", "openvino_ways", precisions=MAY_ROUND),
    Library("zentorch", "zentorch", "zentorch_ways"),  # ./run installs it where the CPU is AMD's.
    Library(
        "zentorch int8",
        "zentorch",
        "zentorch_ways",
        precisions=("int8",),
        variables=("ZENTORCH_SDPA_QK_QUANT", "ZENTORCH_SDPA_PV_QUANT"),
    ),
)

# The largest difference from flashway, as a share of the tensor's largest value.
TOLERANCE = {"f32": 1e-4, "bf16": 4e-2}
ROUNDED_TOLERANCE = {"reduced": 4e-2, "int8": 0.1}
SECONDS_A_TURN = 0.1
# A library whose bf16 is this many times slower than its f32 on the probe is emulating it.
CRAWLING = 3
PROBE = Case("probe", 1, 4, 4, 512, 512, 64, 64, type="bf16")


class RefusedError(Exception):
    """A library cannot do a case in this way."""


class Process:
    """A library's worker. It is frozen between its turns, since idle thread pools spin."""

    def __init__(self, library: Library, only_avx2: bool) -> None:
        self.name = library.name
        self.in_pieces = library.in_pieces
        self.library, self.only_avx2 = library, only_avx2
        self.start()

    def start(self) -> None:
        library = self.library
        python = ROOT / ".deps" / library.environment / "bin" / "python"
        # OpenBLAS has to detect the CPU itself.
        variables = {k: v for k, v in os.environ.items() if not k.startswith("OPENBLAS_")}
        if self.only_avx2:
            variables["LD_PRELOAD"] = str(ROOT / "build/release/bench/libonly_avx2.so")
        self.process = subprocess.Popen(
            [python, Path(__file__).with_name("worker.py"), library.module, str(THREADS)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
            env=variables
            | {"OMP_NUM_THREADS": str(THREADS)}
            | dict.fromkeys(library.variables, "1"),
        )

    def ask(self, *request: object) -> Any:
        assert self.process.stdin and self.process.stdout
        self.process.send_signal(signal.SIGCONT)
        with suppress(BrokenPipeError):  # It may also end between two requests.
            print(json.dumps(request), file=self.process.stdin, flush=True)
        line = self.process.stdout.readline()
        if not line:
            raise RuntimeError(f"{self.name} ended with {self.process.wait()} during {request}")
        self.process.send_signal(signal.SIGSTOP)
        reply = json.loads(line)
        if "error" in reply:
            raise RefusedError(reply["error"])
        return reply["value"]

    def close(self) -> None:
        self.process.kill()
        self.process.wait()


@dataclass
class Entrant:
    process: Process
    type: str
    way: str
    turns: list[float] = field(default_factory=list)

    @property
    def seconds(self) -> float:
        return median(self.turns)

    def take_turn(self) -> None:
        self.turns.append(self.process.ask("time", self.type, self.way, SECONDS_A_TURN))


def difference(got: Path, want: Path) -> float:
    with np.load(got) as a, np.load(want) as b:
        return float(np.max([np.abs(a[n] - b[n]).max() / np.abs(b[n]).max() for n in b.files]))


def fastest(entrants: Iterable[Entrant]) -> float:
    return min((entrant.seconds for entrant in entrants), default=float("inf"))


def still_in_reach(peers: list[Entrant]) -> list[Entrant]:
    """The faster half of each library's ways, or two, less any that take twice its best time."""
    kept = []
    for _, group in groupby(peers, lambda entrant: entrant.process):
        ways = sorted(group, key=lambda entrant: entrant.seconds)
        kept += [x for x in ways[: max(2, len(ways) // 2)] if x.seconds < 2 * fastest(ways)]
    return kept


class Contest:
    """Measures cases, and remembers from each what need not be tried in the next."""

    def __init__(self, processes: list[Process], folder: Path, rounds: int) -> None:
        self.us, *self.peers = processes
        self.our_results, self.their_results = folder / "ours.npz", folder / "theirs.npz"
        self.rounds = rounds
        self.rows: dict[Case, Row] = {}
        self.crawls_in_bf16: dict[tuple[str, str], bool] = {}

    def crawls(self, peer: Process, direction: str) -> bool:
        if (peer.name, direction) not in self.crawls_in_bf16:
            probe = asdict(replace(PROBE, direction=direction))
            timed = []
            for element_type, way in peer.ask("begin", probe, ["bf16", "f32"], False):
                with suppress(RefusedError):
                    peer.ask("prepare", element_type, way, str(self.their_results))
                    timed.append(Entrant(peer, element_type, way))
            for entrant in timed * 3:
                entrant.take_turn()
            bf16, f32 = (fastest(e for e in timed if e.type == name) for name in ("bf16", "f32"))
            self.crawls_in_bf16[peer.name, direction] = bf16 > CRAWLING * f32
        return self.crawls_in_bf16[peer.name, direction]

    def candidates(self, peer: Process, case: Case) -> list[Entrant]:
        """A bf16 case is also given as floats, to the way that was fastest in f32."""
        if case.precision not in peer.library.precisions or (
            case.pattern and peer.name != "FlexAttention"
        ):
            return []
        native = case.type == "bf16" and not self.crawls(peer, case.direction)
        types = ["bf16"] if case.precision == "int8" else ["bf16", "f32"] if native else ["f32"]
        in_f32 = self.rows.get(replace(case, type="f32"))
        return [
            Entrant(peer, element_type, way)
            for element_type, way in peer.ask("begin", asdict(case), types, peer.in_pieces)
            if element_type == case.type or in_f32 is None or way == in_f32.ways.get(peer.name)
        ]

    def agrees(self, entrant: Entrant, row: Row) -> bool:
        try:
            entrant.process.ask("prepare", entrant.type, entrant.way, str(self.their_results))
            error = difference(self.their_results, self.our_results)
            if not error <= ROUNDED_TOLERANCE.get(row.case.precision, TOLERANCE[row.case.type]):
                raise RefusedError(f"its result differs by {error:.1e}")
        except RefusedError as reason:
            row.notes.append(f"{entrant.process.name}, {entrant.way}: {reason}")
            return False
        return True

    def measure(self, case: Case) -> Row:
        if case.name in ("packed", "window", "decode"):
            # The many ways of the first two take gigabytes, which some peers never give back.
            for peer in self.peers:
                peer.close()
                peer.start()
        row = Row(case)
        ways = self.us.ask("begin", asdict(case), [case.type], False)
        ours = [Entrant(self.us, *way) for way in ways]
        for entrant in reversed(ours):  # The first is the finest, and its result stays.
            self.us.ask("prepare", entrant.type, entrant.way, str(self.our_results))
        entrants = (entrant for peer in self.peers for entrant in self.candidates(peer, case))
        running = [entrant for entrant in entrants if self.agrees(entrant, row)]
        for _ in range(self.rounds):
            for entrant in [*ours, *running]:
                entrant.take_turn()
            running = still_in_reach(running)
        for entrant in sorted([*ours, *running], key=lambda entrant: -entrant.seconds):
            name = entrant.process.name
            if entrant.process is self.us and len(ours) > 1:
                name += f" {entrant.way}"
            row.seconds[name] = entrant.turns
            row.ways[name] = entrant.way
            if entrant.type != case.type:
                row.ways[name] += ", on float copies"
        self.rows[case] = row
        return row


def all_cases() -> dict[str, Case]:
    """By the names that --filter matches."""
    cases = {
        f"{case.name}/{element_type}/{direction}": replace(
            case, type=element_type, direction=direction
        )
        for element_type in TOLERANCE
        for direction in ("forward", "backward")
        for case in DENSE + OTHERS + PATTERNS
        if direction == "forward" or not (case.name.startswith("decode") or case.pattern)
    }
    cases |= {
        f"{case.name}/reduced/{direction}": replace(case, direction=direction, precision="reduced")
        for direction in ("forward", "backward")
        for case in DENSE
    }
    if (ROOT / ".deps" / "zentorch").is_dir():
        cases |= {
            f"{x.name}/int8/forward": replace(x, type="bf16", precision="int8") for x in DENSE
        }
    return cases


def is_published(case: Case, target: str) -> bool:
    """AVX2 has no bf16 product, so there every library would only widen bf16 to floats."""
    has_product = case.type == "f32" or target != "AVX2"
    return has_product and case.precision == "tensor" and not case.pattern


def main() -> None:
    parser = argparse.ArgumentParser(prog="./run peers", description=__doc__)
    parser.add_argument("--avx2", action="store_true", help="hide later features from all of them")
    parser.add_argument("--filter", default="", help="a regular expression, such as bert/f32")
    parser.add_argument("--rounds", type=int, default=9, help="turns that each library gets")
    parser.add_argument("--out", type=Path, default=ROOT / "build" / "peers", help="a folder")
    arguments = parse_arguments(parser, "avx2")
    cases = [case for name, case in all_cases().items() if re.search(arguments.filter, name)]
    if not cases:
        parser.error(f"no case matches {arguments.filter}")
    out = arguments.out
    out.mkdir(parents=True, exist_ok=True)

    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        processes = [
            stack.enter_context(closing(Process(library, arguments.avx2)))
            for library in LIBRARIES
            if (ROOT / ".deps" / library.environment).is_dir()
        ]
        versions = {process.name: process.ask("version") for process in processes}
        target = instruction_set(versions[report.US].split()[-1])
        if arguments.publish:
            cases = [case for case in cases if is_published(case, target)]
        contest = Contest(processes, folder, arguments.rounds)
        for number, case in enumerate(cases, 1):
            print(f"{number}/{len(cases)} {contest.measure(case)}", file=sys.stderr)

    kinds = report.by_kind(list(contest.rows.values()))
    names = list(dict.fromkeys([*report.OUR_COLUMNS, *versions]))
    how = conditions(arguments.publish, arguments.rounds, target)
    by_peer, by_shape = (
        report.gains_by_peer(kinds, versions, how),
        report.gains_by_shape(kinds, how),
    )
    libraries = ", ".join(f"{name} {version}" for name, version in versions.items())
    text = "\n\n".join([libraries, report.details(kinds, names), by_shape])
    print(text)
    (out / "peers.md").write_text(text + "\n", encoding="utf-8")
    report.draw_chart(kinds, names, how, out / "peers.svg")
    print(f"wrote peers.md and peers.svg to {out}", file=sys.stderr)
    if arguments.publish:
        publish(f"peers-{target}", by_shape)
    if arguments.publish and target == "AVX2":
        publish("headline", by_peer, "README.md")
        shutil.copy(out / "peers.svg", ROOT / "docs")


if __name__ == "__main__":
    main()
