"""What masks, options, precisions and caches cost or gain: a choice of ./run bench's cases."""

import argparse
import json
import subprocess

from figures import ROOT, conditions, median_of, parse_arguments, publish, table

PEAK = "the float peak"
TENSORS = "your own bf16 tensors"
DENSE = "2,048 adjacent keys"
CASES = {
    "suite/long/f32/forward": ("Forward", PEAK),
    "suite/long/f32/backward": ("Backward", PEAK),
    "threads/two/long/forward": ("Two threads", "one"),
    "shape/dim_80_vs_64/forward": ("Head size 80", "64"),
    "shape/length_197_vs_192/forward": ("197 tokens", "192"),
    "shape/many_short_vs_bert/forward": ("many-short", "bert"),
    "shape/packed_vs_causal/forward": ("packed", "one causal document"),
    "dense_mask/as_bits/forward": ("packed, as a `DenseMask`", "`Segments`"),
    "pattern/blocks_of_64/f32/forward": ("An eighth of the blocks of 64", "no mask"),
    "option/soft_cap/forward": ("A soft cap", "none"),
    "option/dropout/forward": ("Dropout", "none"),
    "option/bias/forward": ("A bias for each pair", "none"),
    "int16/long/forward": ("`Precision::int16`", "floats"),
    "int16/long/backward": ("`Precision::int16`, backward", "floats"),
    "decode/suite/bf16": ("decode, in bf16", "only reading the cache"),
    "paged/tensors/bf16/queries_1": ("Decoding from a bf16 `PagedCache`", TENSORS),
    "paged/tensors/int8/queries_1": ("Decoding from an int8 `PagedCache`", TENSORS),
    "paged/tensors/int4/queries_1": ("Decoding from an int4 `PagedCache`", TENSORS),
    "top_k/latent/32768/f32/forward": ("2,048 of 32,768 keys, 64 heads of 576", DENSE),
    "top_k/groups_of_16/32768/f32/forward": ("2,048 of 32,768 keys, 16 heads of 128", DENSE),
    "indexer/f16/32768_keys/4": ("The indexer, 4 queries", PEAK),
    "delta_rule/forward/gate_per_head": ("The gated delta rule", PEAK),
}


def run_bench(*flags: str) -> tuple[str, dict[str, float]]:
    """The instruction set, and each case's speed over that of its yardstick."""
    only = f"--benchmark_filter=^({'|'.join(CASES)})/manual_time$"
    command = [str(ROOT / "build/release/bin/bench"), only, "--benchmark_format=json", *flags]
    report = json.loads(subprocess.check_output(command))
    return report["context"]["instruction set"], {
        case["name"].removesuffix("/manual_time"): value
        for case in report["benchmarks"]
        for counter, value in case.items()
        if counter.startswith(("of_", "times_"))
    }


def main() -> None:
    parser = argparse.ArgumentParser(prog="./run costs", description=__doc__)
    parser.add_argument("--avx2", action="store_true", help="use no later instructions")
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parse_arguments(parser, "avx2")
    flags = ["--avx2"] if arguments.avx2 else []
    targets, rounds = zip(*(run_bench(*flags) for _ in range(arguments.rounds)), strict=True)
    text = table(
        "Speed for each visible pair, over that of a yardstick. A case is forward in f32, unless "
        f"it says otherwise. {conditions(arguments.publish, arguments.rounds, targets[0])}",
        ["Case", "Yardstick", "Ratio"],
        [[*words, median_of([found[name] for found in rounds])] for name, words in CASES.items()],
    )
    print(text)
    if arguments.publish:
        publish("costs", text)


if __name__ == "__main__":
    main()
