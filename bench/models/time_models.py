"""Times unedited models with their framework's attention and with flashway's."""

import argparse
import importlib
import os
import re
import sys

import flashway as fw
from contests import measure
from figures import Ratio, conditions, parse_arguments, publish, table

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
PUBLISHED = {
    "prefill": "SmolLM2-135M, a prompt of 4,096 tokens",
    "paged_decode": "A token after it, from a `PagedCache`",
    "whisper": "Whisper base's encoder",
    "short_prefill": "SmolLM2-135M, a prompt of 32 tokens",
    "short_decode": "A token after it",
    "delta_forward": "The gated delta rule alone, 2,048 tokens",
    "small_sdpa": "SDPA alone, one query, 40 keys",
    "small_gradients": "The same, with backward",
    "recipe_embed": "sentence-transformers, MiniLM on 48 texts",
    "recipe_embed_packed": "The same, packed",
    "recipe_lora": "peft, a LoRA step on 1,024 packed tokens",
    "recipe_unet": "diffusers, a U-Net's step on 64 \u00d7 64 latents",
    "recipe_vit": "timm, ViT-S/16 on 8 images",
    "keras_layer": "Keras's `MultiHeadAttention` on JAX, 2,048 tokens",
}
# The largest difference between the two results, as a share of their norm.
TOLERANCE = {"f32": 1e-3, "bf16": 0.2}


def main() -> None:
    parser = argparse.ArgumentParser(prog="./run models [--avx2]", description=__doc__)
    parser.add_argument("--filter", default="", help="a regular expression, such as whisper/f32")
    parser.add_argument("--rounds", type=int, default=3, help="turns that each side gets")
    arguments = parse_arguments(parser)
    only = f"^({'|'.join(PUBLISHED)})/f32" if arguments.publish else arguments.filter
    cases = [
        (module, case, element_type)
        for module, names in CASES.items()
        for case in names
        for element_type in TOLERANCE
        if re.search(only, f"{case}/{element_type}")
    ]
    if not cases:
        parser.error(f"no case matches {arguments.filter}")

    os.environ["KERAS_BACKEND"] = "jax"
    rows: list[list[str | Ratio]] = []
    for module, case, element_type in cases:
        contest = getattr(importlib.import_module(module), case)(element_type)
        title = PUBLISHED[case] if arguments.publish else f"{case}/{element_type}"
        rows.append([title, *measure(contest, arguments.rounds, TOLERANCE[element_type])])
        print(*rows[-1], contest.remark(), file=sys.stderr)
    text = table(
        "Milliseconds with the framework's own attention, and with flashway's. "
        + conditions(arguments.publish, arguments.rounds, fw.active_target()),
        ["Case", "Framework", "flashway", "Gain"],
        rows,
    )
    print(text)
    if arguments.publish:
        publish("models", text)


if __name__ == "__main__":
    main()
