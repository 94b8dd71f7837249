"""Prints the modelled speed of whole calls on Arm's Neoverse cores, and the model's own error."""

import argparse
import re
import subprocess
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

from figures import ROOT, machine, parse_arguments, publish, table
from model import LLVM, X86, Trace, arm, short_name

BUILD = ROOT / "build"
_NEWEST = "max,sve-default-vector-length=16"
CORES = {
    "neoverse-v2": (16, _NEWEST),
    "neoverse-v1": (16, _NEWEST),
    "neoverse-n1": (8, "neoverse-n1"),
}
"""For each, the multiply-adds of floats in a cycle, and a CPU of qemu's with the same products."""
COMPILERS = {"gcc": "g++", "clang": "clang"}
_AVX2_PEAK = 16


@dataclass(frozen=True)
class Case:
    title: str
    work: str
    queries: int = 256
    keys: int = 384
    heads: int = 2
    kv_heads: int = 1
    dim: int = 128

    def command(self, build: str, suffix: str = "", runs: int = 0) -> list[str]:
        sizes = self.queries, self.keys, self.heads, self.kv_heads, self.dim, runs
        return [str(BUILD / f"cycles-{build}/one_call"), self.work + suffix, *map(str, sizes)]

    def multiply_adds(self) -> int:
        matmuls = 5 if self.work.endswith("backward") else 2
        return matmuls * self.queries * self.keys * self.heads * self.dim


def _step(title: str, work: str) -> Case:
    return Case(title, work, queries=1, keys=1024, heads=8, kv_heads=2)


LIBRARY = (
    Case("f32 forward", "f32"),
    Case("f32 backward", "f32-backward"),
    Case("bf16 forward", "bf16"),
    Case("bf16 backward", "bf16-backward"),
    Case("int8 forward", "int8"),
    _step("Decoding from f16", "f16"),
    _step("Decoding from f16, under int16", "f16-int16"),
    _step("Decoding from q8_0", "q8_0"),
    _step("Decoding from q8_0, under int16", "q8_0-int16"),
    _step("Decoding from q4_0, under int16", "q4_0-int16"),
)
IN_GGML = (
    Case("A prompt, from f16", "f16", queries=64, keys=256, heads=4),
    Case("A prompt, from bf16", "bf16", queries=64, keys=256, heads=4),
    _step("Decoding from f16", "f16"),
    _step("Decoding from q8_0", "q8_0"),
)


def _show(caption: str, columns: list[str], rows: list[list[str]]) -> str:
    text = table(caption, ["Case", *columns], rows)
    print(f"\n{text}", flush=True)
    return text


def _total(cycles: Counter[str], label: str, functions: int) -> int:
    for symbol, count in cycles.most_common(functions):
        print(f"{label}: {count:9} {count / cycles.total():4.0%} {short_name(symbol)[:90]}")
    return cycles.total()


def library_row(case: Case, options: argparse.Namespace) -> list[str]:
    row = [case.title]
    for compiler in options.compilers:
        cpus = {CORES[core][1] for core in options.cores}
        traces = {cpu: Trace(arm(cpu), case.command(compiler)) for cpu in cpus}
        for core in options.cores:
            peak, cpu = CORES[core]
            label = f"{case.title}, {compiler}, {core}"
            cycles = _total(traces[cpu].cycles(core), label, options.functions)
            row.append(f"{case.multiply_adds() / peak / cycles:.0%}")
    return row


def ggml_row(case: Case, options: argparse.Namespace) -> list[str]:
    def cycles(build: str, suffix: str, setting: str) -> int:
        trace = Trace(arm(_NEWEST), case.command(build, suffix), FLASHWAY_GGML=setting)
        if setting == "count" and "served 2 calls, and left 0" not in trace.messages:
            raise RuntimeError(f"the calls did not reach flashway: {trace.messages}")
        label = f"{case.title}, {build}{suffix}, {setting}"
        return _total(trace.cycles("neoverse-v2"), label, options.functions)

    # Without flash attention, llama.cpp takes no quantised V.
    ways = ("", "-plain") if case.work.endswith("f16") else ("",)
    stock = [min(cycles(build, way, "0") for way in ways) for build in ("ggml-neon", "ggml-sve")]
    ours = cycles("ggml-sve", "", "count")
    return [case.title, *(f"{count:,}" for count in (*stock, ours)), f"{min(stock) / ours:.2f}"]


def error_row(case: Case) -> list[str]:
    measured = int(subprocess.check_output(case.command("avx2", runs=400)))
    modelled = Trace(X86, case.command("avx2")).cycles("native").total()
    shares = (case.multiply_adds() / _AVX2_PEAK / cycles for cycles in (modelled, measured))
    return [case.title, *(f"{share:.0%}" for share in shares), f"{measured / modelled:.2f}"]


def main() -> None:
    parser = argparse.ArgumentParser(prog="./run cycles", description=__doc__)
    parser.add_argument("--only", choices=["library", "ggml", "error"], help="one of the tables")
    parser.add_argument("--filter", default="", help="a regular expression for the rows' titles")
    parser.add_argument("--cores", nargs="+", choices=CORES, default=list(CORES))
    parser.add_argument("--compilers", nargs="+", choices=COMPILERS, default=list(COMPILERS))
    parser.add_argument("--functions", type=int, default=0, help="list this many of the slowest")
    options = parse_arguments(parser)
    if options.publish:
        options.only, options.compilers = "library", ["gcc"]

    def chosen(part: str, cases: tuple[Case, ...]) -> list[Case]:
        return [
            x for x in cases if options.only in (None, part) and re.search(options.filter, x.title)
        ]

    with ThreadPoolExecutor(2) as pool:
        if cases := chosen("library", LIBRARY):
            columns = [
                f"{core}, {COMPILERS[x]}" for x in options.compilers for core in options.cores
            ]
            rows = list(pool.map(lambda case: library_row(case, options), cases))
            how = f"**modelled** by llvm-mca {LLVM} on {machine(options.publish)}"
            text = _show(f"Share of each core's f32 peak, {how}.", columns, rows)
            if options.publish:
                publish("cycles", text)
        if cases := chosen("ggml", IN_GGML):
            rows = list(pool.map(lambda case: ggml_row(case, options), cases))
            columns = ["Stock, NEON", "Stock, SVE2", "flashway", "Gain"]
            _show("Cycles of one layer in ggml, modelled on a Neoverse V2", columns, rows)
    if cases := chosen("error", (*LIBRARY[:2], LIBRARY[5], LIBRARY[8])):
        caption = "The model's error: this machine's share of its AVX2 peak"
        _show(caption, ["Modelled", "Measured", "Model's optimism"], list(map(error_row, cases)))


if __name__ == "__main__":
    main()
