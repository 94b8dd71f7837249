"""What each type of PagedCache does to SmolLM2's perplexity."""

import math

import torch
import transformers

import flashway.transformers
from torch_models import SMOL, manual_as_tokens

PARTS, TOKENS = 4, 2048
TYPES = (("f32", "f32"), ("bf16", "bf16"), ("int8", "int8"), ("int8", "int4"), ("int4", "int4"))


def report() -> None:
    model = transformers.AutoModelForCausalLM.from_pretrained(
        SMOL, dtype=torch.float32, attn_implementation="fw"
    )
    parts = manual_as_tokens(SMOL, PARTS * TOKENS).view(PARTS, 1, TOKENS)
    print("| Keys | Values | Perplexity | Rise |\n|---|---|--:|--:|")
    found = []
    for keys, values in TYPES:
        with torch.inference_mode():
            caches = (flashway.transformers.PagedCache(TOKENS, keys, values) for _ in parts)  # type: ignore[arg-type]
            losses = [
                model(ids, labels=ids, past_key_values=cache).loss
                for ids, cache in zip(parts, caches, strict=True)
            ]
        found.append(math.exp(sum(losses) / PARTS))
        print(
            f"| {keys} | {values} | {found[-1]:.3f} | {found[-1] / found[0] - 1:.2%} |", flush=True
        )


if __name__ == "__main__":
    report()
