"""Times llama.cpp, one layer of ggml and whisper.cpp, with flashway and with ggml's own kernel.

Both sides are one build, under FLASHWAY_GGML=count or 0. They take turns, and each keeps its best.
"""

import argparse
import json
import os
import re
import subprocess
import tempfile
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path

from matplotlib.figure import Figure

ROOT = Path(__file__).resolve().parents[2]
MODELS = ROOT / ".deps/ggml-models"
THREADS = str(len(os.sched_getaffinity(0)))


@dataclass(frozen=True)
class Side:
    name: str
    on_flashway: bool
    flash_attention: str = "on"
    cache: str = "f16"


OURS = Side("flashway", True)
STOCK = (Side("stock, -fa on", False), Side("stock, -fa off", False, "off"))
QUANTISED = (Side("flashway, q8_0", True, cache="q8_0"), Side("flashway, q4_0", True, cache="q4_0"))
COLOURS = {OURS: "#0b5cad", STOCK[0]: "#d9822b", STOCK[1]: "#8a8f98"}

Rates = dict[tuple[str, Side, int], float]
"""Tokens a second, by the kind of test, the side and the depth."""
Times = dict[tuple[bool, str], float]
"""Microseconds, by whether flashway is on and the benchmark's name."""


def run(on_flashway: bool, *command: str | Path) -> subprocess.CompletedProcess[str]:
    setting = os.environ | {"FLASHWAY_GGML": "count" if on_flashway else "0"}
    done = subprocess.run(command, env=setting, capture_output=True, text=True, check=False)
    if done.returncode != 0:
        raise RuntimeError(f"{command[0]} failed:\n{done.stderr}")
    if on_flashway and not re.search(r"served [1-9]\d* calls, and left 0 ", done.stderr):
        raise RuntimeError(f"the calls did not all reach flashway:\n{done.stderr}")
    return done


def time_model(program: Path, depths: list[int], rounds: int) -> Rates:
    rates: Rates = defaultdict(float)
    for depth in depths:
        # An empty cache is quick to time, and there the sides differ by less than the noise.
        for side in (OURS, *STOCK, *QUANTISED) * (rounds if depth else 3 * rounds):
            flags = f"-fa {side.flash_attention} -ctk {side.cache} -ctv {side.cache} -t {THREADS} "
            flags += f"-p 512 -n 32 -d {depth} -r 2 --no-warmup -o json"
            model = MODELS / "smollm2-q8_0.gguf"
            done = run(side.on_flashway, program, "-m", model, *flags.split())
            for test in json.loads(done.stdout):
                key = ("Prompt" if test["n_prompt"] else "Generation", side, depth)
                rates[key] = max(rates[key], *test["samples_ts"])
    return rates


def print_model(rates: Rates, depths: list[int]) -> None:
    names = [side.name for side in (*STOCK, OURS)] + ["Gain"] + [side.name for side in QUANTISED]
    print(f"\n| SmolLM2, tokens a second | {' | '.join(names)} |\n|---|{'--:|' * len(names)}")
    for kind in ("Prompt", "Generation"):
        for depth in depths:
            *stock, ours, q8, q4 = (rates[kind, s, depth] for s in (*STOCK, OURS, *QUANTISED))
            cells = [f"{rate:.0f}" for rate in (*stock, ours, q8, q4)]
            cells.insert(3, f"{ours / max(stock):.2f}")
            print(f"| {kind} at a depth of {depth:,} | {' | '.join(cells)} |")


def plot_model(rates: Rates, depths: list[int], path: Path) -> None:
    figure = Figure(figsize=(9, 3.2), layout="constrained")
    for axes, kind in zip(figure.subplots(1, 2), ("Prompt", "Generation"), strict=True):
        for side, colour in COLOURS.items():
            speeds = [rates[kind, side, depth] for depth in depths]
            axes.plot(depths, speeds, "o-", color=colour, label=side.name)
        axes.set(title=kind, xlabel="Tokens already in the cache", ylabel="Tokens a second")
        axes.set(ylim=(0, None), xticks=depths)
        axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False)
    figure.savefig(path, metadata={"Date": None, "Creator": None})
    print(f"\nThe plot is in {path}")


def best_times(
    program: Path, rounds: int, our_cases: str, stock_cases: str, *arguments: str | Path
) -> Times:
    best: Times = defaultdict(lambda: float("inf"))
    for ours in (True, False) * rounds:
        only = our_cases if ours else stock_cases
        flags = ["--benchmark_format=json", f"--benchmark_filter={only}"]
        done = run(ours, program, *arguments, *flags)
        for case in json.loads(done.stdout)["benchmarks"]:
            key = (ours, case["name"].split("/min_time")[0])
            best[key] = min(best[key], case["real_time"])
    return best


def time_delta_rule(program: Path, rounds: int) -> None:
    best = best_times(program, rounds + 2, "delta_rule", "delta_rule")
    print("\n| The delta rule | Stock, ms | flashway, ms | Gain |\n|---|--:|--:|--:|")
    for name in [name for ours, name in best if ours]:
        _, gates, tokens = name.split("/")
        stock, ours = (best[side, name] / 1000 for side in (False, True))
        print(f"| {gates} gates, {tokens} tokens | {stock:.3g} | {ours:.3g} | {stock / ours:.2f} |")


def time_layers(program: Path, rounds: int) -> None:
    best = best_times(program, rounds, "flash/", "/f16/")
    cases = [name.split("/") for ours, name in best if ours]
    columns = list(dict.fromkeys((kind, size) for _, kind, _, size in cases))
    names = [size if kind == "f16" else f"{kind}, over f16" for kind, size in columns]
    print(
        f"\n| One layer's gain; queries@depth | {' | '.join(names)} |\n|---|{'--:|' * len(names)}"
    )
    for heads in dict.fromkeys(heads for _, _, heads, _ in cases):
        cells = []
        for kind, size in columns:
            stock = min(best[False, f"{way}/f16/{heads}/{size}"] for way in ("flash", "plain"))
            other = stock if kind == "f16" else best[True, f"flash/f16/{heads}/{size}"]
            gain = other / best[True, f"flash/{kind}/{heads}/{size}"]
            cells.append(f"{gain:.2f}" if gain else "")
        print(f"| {heads} | {' | '.join(cells)} |")


def print_gains(title: str, best: Times) -> None:
    print(f"\n| {title} | Stock, ms | flashway, ms | Gain |\n|---|--:|--:|--:|")
    for name in [name for ours, name in best if ours]:
        stock, ours = (best[side, name] / 1000 for side in (False, True))
        print(f"| {name} | {stock:.4g} | {ours:.4g} | {stock / ours:.2f} |")


def time_sparse_layers(program: Path, rounds: int) -> None:
    print_gains("Top-k sparse attention", best_times(program, rounds, "chosen/", "chosen/"))
    print_gains("Any share of the keys", best_times(program, rounds, "share/", "share/"))


def time_sparse_model(program: Path, rounds: int) -> None:
    with tempfile.TemporaryDirectory() as folder:
        cache = Path(folder) / "cache"
        run(True, program, "fill", cache)
        best = best_times(program, rounds, ".", ".", "time", cache)
    print_gains("A token of DeepSeek V3.2's layers, at a depth of 32,768", best)


def time_whisper(program: Path, rounds: int) -> None:
    speech = ROOT / ".deps/whisper/whisper.cpp/samples/jfk.wav"
    times = defaultdict(list)
    for side in (*STOCK, OURS) * (rounds + 2):
        flags = ["-t", THREADS, "-fa" if side.flash_attention == "on" else "-nfa"]
        done = run(side.on_flashway, program, "-m", MODELS / "whisper-tiny.bin", speech, *flags)
        times[side].append(float(re.findall(r"encode time = +([\d.]+)", done.stderr)[0]))
    *stock, ours = (min(times[side]) for side in (*STOCK, OURS))
    print(
        f"\nWhisper tiny's encoder: {ours:.0f} ms, against {stock[0]:.0f} ms with -fa and", end=" "
    )
    print(f"{stock[1]:.0f} ms without, a gain of {min(stock) / ours:.2f}")


def main() -> None:
    parser = argparse.ArgumentParser(prog="./run llama [--avx2]", description=__doc__)
    parser.add_argument("--depths", type=int, nargs="+", default=[0, 1024, 4096])
    parser.add_argument("--rounds", type=int, default=2)
    parser.add_argument("--only", choices=["model", "layers", "delta_rule", "sparse", "whisper"])
    parser.add_argument("--plot", type=Path, default=ROOT / "build/llama.svg")
    parser.add_argument("--build-suffix", required=True, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.rounds < 1 or min(arguments.depths) < 0:
        parser.error("expected 1 round or more, and depths from 0 up")

    def program(project: str, name: str) -> Path:
        return ROOT / "build" / f"{project}{arguments.build_suffix}" / "bin" / name

    print(f"{THREADS} threads")
    if arguments.only in (None, "model"):
        rates = time_model(program("llama", "llama-bench"), arguments.depths, arguments.rounds)
        print_model(rates, arguments.depths)
        plot_model(rates, arguments.depths, arguments.plot)
    if arguments.only in (None, "layers"):
        time_layers(program("ggml", "layer_bench"), arguments.rounds)
    if arguments.only in (None, "delta_rule"):
        time_delta_rule(program("ggml", "layer_bench"), arguments.rounds)
    if arguments.only in (None, "sparse"):
        time_sparse_layers(program("ggml", "sparse_layer_bench"), arguments.rounds)
        time_sparse_model(program("ggml", "sparse_model_bench"), arguments.rounds)
    if arguments.only in (None, "whisper"):
        time_whisper(program("whisper", "whisper-cli"), arguments.rounds)


if __name__ == "__main__":
    main()
