"""Times flashway and its peers in turns, checks that they agree, and writes a table and a chart."""

import argparse
import json
import os
import re
import signal
import subprocess
import sys
import tempfile
from collections.abc import Iterable
from contextlib import ExitStack, closing, suppress
from dataclasses import asdict, dataclass, replace
from itertools import groupby
from pathlib import Path
from typing import Any

import numpy as np

from cases import DENSE, OTHERS, PATTERNS, Case
from report import Row, write_report

ROOT = Path(__file__).parents[2]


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

    def __init__(self, library: Library, threads: int) -> None:
        self.name = library.name
        self.in_pieces = library.in_pieces
        self.library, self.threads = library, threads
        self.start()

    def start(self) -> None:
        library, threads = self.library, self.threads
        python = ROOT / ".deps" / library.environment / "bin" / "python"
        # OpenBLAS has to detect the CPU itself.
        variables = {k: v for k, v in os.environ.items() if not k.startswith("OPENBLAS_")}
        self.process = subprocess.Popen(
            [python, Path(__file__).with_name("worker.py"), library.module, str(threads)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
            env=variables
            | {"OMP_NUM_THREADS": str(threads)}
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
    seconds: float = float("inf")

    def take_turn(self) -> None:
        seconds = self.process.ask("time", self.type, self.way, SECONDS_A_TURN)
        self.seconds = min(self.seconds, seconds)


def difference(got: Path, want: Path) -> float:
    with np.load(got) as a, np.load(want) as b:
        return float(np.max([np.abs(a[n] - b[n]).max() / np.abs(b[n]).max() for n in b.files]))


def fastest(entrants: Iterable[Entrant]) -> float:
    return min((entrant.seconds for entrant in entrants), default=float("inf"))


def still_in_reach(peers: list[Entrant]) -> list[Entrant]:
    """The faster half of each library's ways, or two. Noise does not explain a factor of two."""
    kept = []
    for _, group in groupby(peers, lambda entrant: entrant.process):
        ways = sorted(group, key=lambda entrant: entrant.seconds)
        kept += ways[: max(2, len(ways) // 2)]
    return [entrant for entrant in kept if entrant.seconds < 2 * fastest(peers)]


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
        theirs = [entrant for entrant in entrants if self.agrees(entrant, row)]
        running = theirs
        for _ in range(self.rounds):
            for entrant in [*ours, *running]:
                entrant.take_turn()
            running = still_in_reach(running)
        operations = case.operations()
        for entrant in sorted([*ours, *theirs], key=lambda entrant: -entrant.seconds):
            name = entrant.process.name
            if entrant.process is self.us and len(ours) > 1:
                name += f" {entrant.way}"
            row.rates[name] = operations / entrant.seconds / 1e9
            row.ways[name] = entrant.way
            if entrant.type != case.type:
                row.ways[name] += ", on float copies"
        self.rows[case] = row
        return row


def main() -> None:
    parser = argparse.ArgumentParser(prog="./run peers", description=__doc__)
    parser.add_argument("--filter", default="", help="a regular expression, such as bert/f32")
    parser.add_argument("--threads", type=int, default=len(os.sched_getaffinity(0)))
    parser.add_argument("--rounds", type=int, default=12, help="turns that each library gets")
    parser.add_argument("--out", type=Path, default=ROOT / "build" / "peers", help="a folder")
    arguments = parser.parse_args()
    if min(arguments.threads, arguments.rounds) < 1:
        parser.error("--threads and --rounds must be 1 or more")

    cases = [
        replace(case, type=element_type, direction=direction)
        for element_type in TOLERANCE
        for direction in ("forward", "backward")
        for case in DENSE + OTHERS + PATTERNS
        if (direction == "forward" or not (case.name.startswith("decode") or case.pattern))
        and re.search(arguments.filter, f"{case.name}/{element_type}/{direction}")
    ]
    cases += [
        replace(case, direction=direction, precision="reduced")
        for direction in ("forward", "backward")
        for case in DENSE
        if re.search(arguments.filter, f"{case.name}/reduced/{direction}")
    ]
    if (ROOT / ".deps" / "zentorch").is_dir():
        cases += [
            replace(case, type="bf16", precision="int8")
            for case in DENSE
            if re.search(arguments.filter, f"{case.name}/int8/forward")
        ]
    if not cases:
        parser.error(f"no case matches {arguments.filter}")
    arguments.out.mkdir(parents=True, exist_ok=True)

    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        processes = [
            stack.enter_context(closing(Process(library, arguments.threads)))
            for library in LIBRARIES
            if (ROOT / ".deps" / library.environment).is_dir()
        ]
        versions = {process.name: process.ask("version") for process in processes}
        contest = Contest(processes, folder, arguments.rounds)
        for number, case in enumerate(cases, 1):
            print(f"{number}/{len(cases)} {contest.measure(case)}", file=sys.stderr)
    rows = list(contest.rows.values())
    print(write_report(rows, versions, arguments.threads, arguments.out))
    print(f"wrote peers.md and peers.svg to {arguments.out}", file=sys.stderr)


if __name__ == "__main__":
    main()
