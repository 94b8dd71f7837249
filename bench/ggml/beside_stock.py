"""Times llama.cpp, whisper.cpp and single operations of ggml, with flashway and without it.

Both sides are one build, under FLASHWAY_GGML=count or 0. Stock counts with its faster way.
"""

import argparse
import json
import os
import re
import subprocess
import tempfile
from collections import defaultdict
from pathlib import Path
from statistics import median

from figures import (
    ROOT,
    THREADS,
    Ratio,
    conditions,
    gain,
    milliseconds,
    parse_arguments,
    publish,
    table,
)

MODELS = ROOT / ".deps/ggml-models"
SIDES = ((True, True), (False, True), (False, False))
"""Whether flashway is on, and whether flash attention is."""
LLAMA_3 = "32 / 8 heads of 128"
PUBLISHED = {
    "flash/f16/9:3x64/1@0": "Attention, 9 / 3 heads of 64, one query, one key",
    "flash/f16/32:8x128/1@4096": f"Attention, {LLAMA_3}, one query, 4,096 keys",
    "flash/q8_0/32:8x128/1@4096": "The same from a q8_0 cache",
    "flash/f16/32:8x128/128@4096": f"Attention, {LLAMA_3}, 128 queries, 4,096 keys",
    "delta_rule/1/1": "The gated delta rule, one token",
    "delta_rule/1/512": "The gated delta rule, 512 tokens",
    "chosen/latent/f16/1@2048of32768": "Latent attention on 2,048 of 32,768 keys, one query",
    "chosen/indexer/f16/1@2048of32768": "Its indexer, one query",
    "chosen/indexer/f16/512@2048of32768": "Its indexer, 512 queries",
}

Row = list[str | Ratio]


def run(on_flashway: bool, *command: str | Path) -> subprocess.CompletedProcess[str]:
    setting = os.environ | {"FLASHWAY_GGML": "count" if on_flashway else "0"}
    done = subprocess.run(command, env=setting, capture_output=True, text=True, check=False)
    if done.returncode != 0:
        raise RuntimeError(f"{command[0]} failed:\n{done.stderr}")
    if on_flashway and not re.search(r"served [1-9]\d* calls, and left 0 ", done.stderr):
        raise RuntimeError(f"the calls did not all reach flashway:\n{done.stderr}")
    return done


def row(title: str, ours: list[float], *stock_ways: list[float]) -> Row:
    """The times are in milliseconds, one for each round."""
    stock = min(filter(None, stock_ways), key=median)
    return [title, *(milliseconds(median(x)) for x in (stock, ours)), gain(stock, ours)]


def time_model(program: Path, depths: list[int], rounds: int) -> list[Row]:
    times = defaultdict(list)
    for depth in depths:
        for ours, flash in SIDES * rounds:
            flags = f"-fa {'on' if flash else 'off'} -t {THREADS} -p 512 -n 32 -d {depth} -r 2 "
            flags += "--no-warmup -o json"
            done = run(ours, program, "-m", MODELS / "smollm2-q8_0.gguf", *flags.split())
            for test in json.loads(done.stdout):
                kind = "a prompt's token" if test["n_prompt"] else "a generated token"
                times[kind, depth, ours, flash].append(1000 / max(test["samples_ts"]))
    return [
        row(f"SmolLM2-135M, {kind} after {depth:,}", *(times[kind, depth, *x] for x in SIDES))
        for kind in ("a prompt's token", "a generated token")
        for depth in depths
    ]


def time_whisper(program: Path, rounds: int) -> list[Row]:
    speech = ROOT / ".deps/whisper/whisper.cpp/samples/jfk.wav"
    times = defaultdict(list)
    for ours, flash in SIDES * rounds:
        flags = ["-t", str(THREADS), "-fa" if flash else "-nfa"]
        done = run(ours, program, "-m", MODELS / "whisper-tiny.bin", speech, *flags)
        times[ours, flash].append(float(re.findall(r"encode time = +([\d.]+)", done.stderr)[0]))
    return [row("Whisper tiny's encoder", *(times[side] for side in SIDES))]


def time_cases(program: Path, rounds: int, only: str, *arguments: str | Path) -> list[Row]:
    """A program on Google Benchmark. Stock also runs the "plain/" twin of each "flash/" case."""
    times = defaultdict(list)
    for ours in (True, False) * rounds:
        cases = only if ours else only.replace("flash/", "(flash|plain)/")
        done = run(
            ours, program, *arguments, "--benchmark_format=json", f"--benchmark_filter={cases}"
        )
        for case in json.loads(done.stdout)["benchmarks"]:
            times[ours, case["name"].split("/min_time")[0]].append(case["real_time"] / 1000)
    return [
        row(
            PUBLISHED.get(name, name),
            times[True, name],
            times[False, name],
            times[False, name.replace("flash/", "plain/")],
        )
        for name in [name for ours, name in times if ours]
    ]


def time_sparse_model(program: Path, rounds: int) -> list[Row]:
    """A token of DeepSeek V3.2's layers, at a depth of 32,768."""
    with tempfile.TemporaryDirectory() as folder:
        cache = Path(folder) / "cache"
        run(True, program, "fill", cache)
        return time_cases(program, rounds, ".", "time", cache)


def main() -> None:
    parser = argparse.ArgumentParser(prog="./run llama [--avx2]", description=__doc__)
    parser.add_argument("--depths", type=int, nargs="+", default=[0, 1024, 4096])
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--only", choices=["model", "whisper", "layers", "delta_rule", "sparse"])
    parser.add_argument("--build-suffix", required=True, help=argparse.SUPPRESS)
    arguments = parse_arguments(parser, "build_suffix")
    rounds, suffix = arguments.rounds, arguments.build_suffix
    if min(arguments.depths) < 0:
        parser.error("expected depths from 0 up")
    if arguments.publish and not suffix:
        parser.error("the manual's table is for --avx2")

    def program(project: str, name: str) -> Path:
        return ROOT / "build" / f"{project}{suffix}" / "bin" / name

    layers, sparse = program("ggml", "layer_bench"), program("ggml", "sparse_layer_bench")
    rows = []
    if arguments.only in (None, "model"):
        rows += time_model(program("llama", "llama-bench"), arguments.depths, rounds)
    if arguments.only in (None, "whisper"):
        rows += time_whisper(program("whisper", "whisper-cli"), rounds)
    if arguments.publish:
        published = f"^({'|'.join(PUBLISHED)})/"
        rows += time_cases(layers, rounds, published) + time_cases(sparse, rounds, published)
    else:
        if arguments.only in (None, "layers"):
            rows += time_cases(layers, rounds, "flash/")
        if arguments.only in (None, "delta_rule"):
            rows += time_cases(layers, rounds, "delta_rule")
        if arguments.only in (None, "sparse"):
            rows += time_cases(sparse, rounds, ".")
            rows += time_sparse_model(program("ggml", "sparse_model_bench"), rounds)
    text = table(
        "Milliseconds in llama.cpp and whisper.cpp. "
        + conditions(arguments.publish, rounds, "AVX2" if suffix else ""),
        ["Case", "Stock", "flashway", "Gain"],
        rows,
    )
    print(text)
    if arguments.publish:
        publish("llama", text)


if __name__ == "__main__":
    main()
