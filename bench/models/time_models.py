"""Times unedited models with their framework's attention and with flashway's."""

import argparse
import importlib
import os
import re

import flashway as fw
from contests import measure

CASES = {
    "torch_models": (
        "prefill",
        "decode",
        "paged_decode",
        "generate_batch",
        "train",
        "whisper",
        "ragged",
        "compiled_window",
        "short_prefill",
        "short_decode",
        "short_paged_decode",
    ),
    "delta_rule_models": (
        "delta_forward",
        "delta_train",
        "delta_decode",
        "kda_forward",
        "hybrid_prefill",
        "hybrid_decode",
        "hybrid_train",
    ),
    "small_calls": (
        "small_attention",
        "small_sdpa",
        "small_switch",
        "small_cache",
        "small_bias",
        "small_numpy",
        "small_recorded",
        "small_gradients",
        "small_switch_gradients",
        "small_first_call",
    ),
    "recipe_models": (
        "recipe_embed",
        "recipe_embed_packed",
        "recipe_lora",
        "recipe_unet",
        "recipe_vit",
        "recipe_vit_large_image",
    ),
    "jax_models": ("causal", "keras_layer"),
    "keras_hub_models": ("gemma_generate", "gemma_train"),
}
# The largest difference between the two results, as a share of their norm.
TOLERANCE = {"f32": 1e-3, "bf16": 0.2}


def main() -> None:
    parser = argparse.ArgumentParser(prog="./run models", description=__doc__)
    parser.add_argument("--filter", default="", help="a regular expression, such as whisper/f32")
    parser.add_argument("--rounds", type=int, default=3, help="turns that each side gets, at least")
    arguments = parser.parse_args()
    cases = [
        (module, case, element_type)
        for module, names in CASES.items()
        for case in names
        for element_type in TOLERANCE
        if re.search(arguments.filter, f"{case}/{element_type}")
    ]
    if not cases or arguments.rounds < 1:
        parser.error("--filter must match a case, and --rounds must be 1 or more")

    os.environ["KERAS_BACKEND"] = "jax"
    print(
        f"| On {fw.active_target()} | Theirs, ms | flashway, ms | Gain | |\n|---|--:|--:|--:|---|"
    )
    for module, case, element_type in cases:
        contest = getattr(importlib.import_module(module), case)(element_type)
        cells = measure(contest, arguments.rounds, TOLERANCE[element_type])
        print(f"| {case}/{element_type} | {cells} |", flush=True)


if __name__ == "__main__":
    main()
