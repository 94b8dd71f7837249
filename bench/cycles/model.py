"""Models the cycles of one call: qemu lists the instructions that run, and llvm-mca times them.

Each distinct visit to a function goes through llvm-mca once, as straight-line code, and counts as
often as it occurs. Caches, page faults and mispredicted branches are not modelled.
"""

import functools
import os
import re
import subprocess
import tempfile
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

LLVM = 19
_LONGEST_VISIT = 40_000
"""A visit with more instructions is timed on evenly spaced windows of them."""
_WINDOW = 2_000
_LEAST_SHARE = 1 / 5000
"""Visits with a smaller share of the instructions count at two instructions a cycle."""
_JUMPS = re.compile(r"(bl|blr|br|ret|callq|retq|jmpq|notrack)\b")
_UNMODELLED = re.compile(
    r"(mrs|msr|svc|dc|dmb|cas|lda?x|stl?x|ldadd|swp|lock|rep|syscall|v?(ld|st)mxcsr|vzeroupper|<unk)"
)

Visit = tuple[str, tuple[int, ...]]
"""A function's name, and the blocks that ran in it before another function did."""


@dataclass(frozen=True)
class Target:
    qemu: Sequence[str]
    mca: Sequence[str]
    jump: str


def arm(cpu: str) -> Target:
    """`cpu` is qemu's, whose features decide which kernels the program chooses."""
    features = "-mattr=+bf16,+i8mm,+fp16fml,+dotprod,+fullfp16,+sve2"
    return Target(("qemu-aarch64", "-cpu", cpu), ("-mtriple=aarch64", features), "b L")


X86 = Target(("qemu-x86_64", "-cpu", "max"), ("-mtriple=x86_64",), "jmp L")


def _output_of(*command: str | Path, given: str = "") -> str:
    return subprocess.run(command, input=given, capture_output=True, text=True, check=True).stdout


@functools.cache
def _listing(program: Path) -> dict[int, str]:
    text = _output_of(f"llvm-objdump-{LLVM}", "-d", "--no-show-raw-insn", program)
    return {int(at, 16): line for at, line in re.findall(r"(?m)^ *([0-9a-f]+):\s+(\S.*)$", text)}


def _read_log(log: Iterable[str]) -> tuple[Counter[Visit], dict[int, list[int]]]:
    """The visits between the two markers, and the instructions' addresses in each block."""
    visits: Counter[Visit] = Counter()
    blocks: dict[int, list[int]] = {}
    function: str | None = None
    path: list[int] = []
    addresses: list[int] = []
    for line in log:
        if line.startswith("IN:"):
            addresses = []
        elif line.startswith("0x"):
            addresses.append(int(line.split(":")[0], 16))
            blocks[addresses[0]] = addresses
        elif line.startswith("Trace") and (function is not None or line.endswith("begin_trace\n")):
            name = line.rsplit("]", 1)[1].strip()
            if name != function and function is not None:
                visits[function, tuple(path)] += 1
                path = []
            if name == "end_trace":
                return visits, blocks
            function = name
            path.append(int(line.split("/")[1], 16))
    raise RuntimeError("the program did not pass its two markers")


class Trace:
    """What a program runs between its markers."""

    def __init__(self, target: Target, command: Sequence[str], **environment: str) -> None:
        self._target = target
        with tempfile.NamedTemporaryFile("r") as log:
            logging = "-d", "in_asm,exec,nochain", "-D", log.name
            traced = [*target.qemu, *logging, *command]
            done = subprocess.run(
                traced, env=os.environ | environment, capture_output=True, text=True, check=True
            )
            self.messages = done.stderr
            self._visits, blocks = _read_log(log)
        listing = _listing(Path(command[0]))
        self._blocks = {
            block: [self._for_mca(listing[at]) for at in blocks[block] if at in listing]
            for block in {block for _, path in self._visits for block in path}
        }

    def _for_mca(self, instruction: str) -> str:
        if _JUMPS.match(instruction):
            return self._target.jump
        if _UNMODELLED.match(instruction):
            return "nop"
        return re.sub(r"0x[0-9a-f]+ <.*>", "L", re.sub(r"\s+(//|# ).*", "", instruction))

    def cycles(self, cpu: str) -> Counter[str]:
        """By function, on one of llvm-mca's CPUs."""
        code = {v: [line for block in v[1] for line in self._blocks[block]] for v in self._visits}
        least = _LEAST_SHARE * sum(len(code[v]) * count for v, count in self._visits.items())
        # A short visit is repeated, as the next one would fill the pipeline behind it.
        samples = {
            v: _windows(code[v]) * max(1, min(count, 3000 // len(code[v])))
            for v, count in self._visits.items()
            if len(code[v]) * count > least
        }
        regions = (
            "\n".join(["# LLVM-MCA-BEGIN", *x, "# LLVM-MCA-END\n"]) for x in samples.values()
        )
        flags = f"-mcpu={cpu}", "-iterations=1", "-all-views=false", "-summary-view"
        report = _output_of(
            f"llvm-mca-{LLVM}", *self._target.mca, *flags, given="L:\n" + "".join(regions)
        )
        totals = zip(samples, re.findall(r"Total Cycles: +(\d+)", report), strict=True)
        pace = {v: int(total) / len(samples[v]) for v, total in totals}
        cycles: Counter[str] = Counter()
        for v, count in self._visits.items():
            cycles[v[0]] += round(pace.get(v, 0.5) * len(code[v]) * count)
        return cycles


def _windows(code: list[str]) -> list[str]:
    if len(code) <= _LONGEST_VISIT:
        return code
    return [line for n in range(10) for line in code[(2 * n + 1) * len(code) // 20 :][:_WINDOW]]


def short_name(symbol: str) -> str:
    name = _output_of(f"llvm-cxxfilt-{LLVM}", "--no-params", symbol).strip()
    return re.sub(r"flashway::(detail::)?(\w+::N_\w+::)?|hwy::", "", name)
