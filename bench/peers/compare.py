"""Times flashway and its peers in turns, checks that they agree, and writes a table and a chart."""

import argparse
import json
import os
import re
import signal
import subprocess
import sys
import tempfile
from contextlib import ExitStack, closing
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from cases import DENSE, OTHERS, Case
from report import Row, write_report

ROOT = Path(__file__).parents[2]

# The name in the report, the folder in .deps that has its Python, and its module.
LIBRARIES = (
    ("flashway", "peers", "flashway_ways"),
    ("PyTorch MKL", "torch-mkl", "torch_ways"),
    ("PyTorch OpenBLAS", "torch-openblas", "torch_ways"),
    ("ONNX Runtime", "peers", "onnx_ways"),
    ("oneDNN", "onednn", "onednn_ways"),
    ("OpenVINO", "peers", "openvino_ways"),
)

# The largest difference from flashway, as a share of the tensor's largest value.
TOLERANCE = {"f32": 1e-4, "bf16": 4e-2}
SECONDS_A_TURN = 0.1
# A library that is this many times slower than another peer sits out the type's other cases.
HOPELESS = 20


class RefusedError(Exception):
    """A library cannot do a case in this way."""


class Process:
    """A library's worker. It is frozen between its turns, since idle thread pools spin."""

    def __init__(self, name: str, environment: str, module: str, threads: int) -> None:
        self.name = name
        python = ROOT / ".deps" / environment / "bin" / "python"
        # OpenBLAS has to detect the CPU itself.
        variables = {k: v for k, v in os.environ.items() if not k.startswith("OPENBLAS_")}
        self.process = subprocess.Popen(
            [python, Path(__file__).with_name("worker.py"), module, str(threads)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
            env=variables | {"OMP_NUM_THREADS": str(threads)},
        )

    def ask(self, *request: object) -> Any:
        assert self.process.stdin and self.process.stdout
        self.process.send_signal(signal.SIGCONT)
        print(json.dumps(request), file=self.process.stdin, flush=True)
        line = self.process.stdout.readline()
        if not line:
            sys.exit(f"the process of {self.name} ended during {request}")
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
    way: str
    seconds: float = float("inf")

    def take_turn(self) -> None:
        self.seconds = min(self.seconds, self.process.ask("time", self.way, SECONDS_A_TURN))


def difference(got: Path, want: Path) -> float:
    with np.load(got) as a, np.load(want) as b:
        return float(np.max([np.abs(a[n] - b[n]).max() / np.abs(b[n]).max() for n in b.files]))


def enter(case: Case, processes: list[Process], folder: Path, row: Row) -> list[Entrant]:
    """Every way that runs and agrees with flashway, which comes first."""
    entrants = []
    ours, theirs = folder / "ours.npz", folder / "theirs.npz"
    for process in processes:
        for way in process.ask("begin", asdict(case)):
            if process is processes[0]:
                process.ask("prepare", way, str(ours))
            else:
                try:
                    process.ask("prepare", way, str(theirs))
                    if not (error := difference(theirs, ours)) <= TOLERANCE[case.type]:
                        raise RefusedError(f"its result differs by {error:.1e}")
                except RefusedError as reason:
                    row.notes.append(f"{process.name}, {way}: {reason}")
                    continue
            entrants.append(Entrant(process, way))
    return entrants


def measure(case: Case, processes: list[Process], folder: Path, rounds: int) -> Row:
    row = Row(case)
    entrants = enter(case, processes, folder, row)
    running = entrants
    for _ in range(rounds):
        for entrant in running:
            entrant.take_turn()
        # Noise does not explain a factor of two.
        best = min((entrant.seconds for entrant in entrants[1:]), default=0.0)
        running = entrants[:1] + [entrant for entrant in running[1:] if entrant.seconds < 2 * best]
    operations = case.operations()
    for entrant in sorted(entrants, key=lambda entrant: -entrant.seconds):
        row.rates[entrant.process.name] = operations / entrant.seconds / 1e9
        row.ways[entrant.process.name] = entrant.way
    return row


def hopeless(row: Row) -> set[str]:
    return {name for name, rate in row.rates.items() if rate * HOPELESS < row.rates[row.best_peer]}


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
        for case in DENSE + OTHERS
        if (case.name, direction) != ("decode", "backward")
        and re.search(arguments.filter, f"{case.name}/{element_type}/{direction}")
    ]
    if not cases:
        parser.error(f"no case matches {arguments.filter}")
    arguments.out.mkdir(parents=True, exist_ok=True)

    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        processes = [
            stack.enter_context(closing(Process(*library, arguments.threads)))
            for library in LIBRARIES
        ]
        versions = {process.name: process.ask("version") for process in processes}
        rows: list[Row] = []
        for number, case in enumerate(cases, 1):
            absent = {name for row in rows if row.case.type == case.type for name in hopeless(row)}
            present = [process for process in processes if process.name not in absent]
            rows.append(measure(case, present, folder, arguments.rounds))
            rows[-1].too_slow = absent
            print(f"{number}/{len(cases)} {rows[-1]}", file=sys.stderr)
    print(write_report(rows, versions, arguments.threads, arguments.out))
    print(f"wrote peers.md and peers.svg to {arguments.out}", file=sys.stderr)


if __name__ == "__main__":
    main()
