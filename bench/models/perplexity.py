"""What each type of PagedCache, and precision="int8", do to the perplexity of a model."""

import argparse
import math
from statistics import mean
from typing import Any

import torch
import transformers
from torch import Tensor

import flashway as fw
import flashway.transformers
from figures import instruction_set, machine, parse_arguments, publish, table
from torch_models import SMOL, cpu_has, manual_as_tokens

PARTS, TOKENS = 4, 2048
TYPES = (("f32", "f32"), ("bf16", "bf16"), ("int8", "int8"), ("int8", "int4"), ("int4", "int4"))


def run_in_int8(model: Any) -> None:
    def attend(_: Any, q: Tensor, k: Tensor, v: Tensor, *_mask: Any, **options: Any) -> Any:
        scale = options["scaling"]
        out = fw.attention(q, k, v, fw.Causal(), layout="bhsd", scale=scale, precision="int8")
        return out.transpose(1, 2), None

    transformers.AttentionInterface.register("in_int8", attend)
    model.set_attn_implementation("in_int8")


@torch.inference_mode()
def main() -> None:
    cpu = parse_arguments(argparse.ArgumentParser("./run perplexity", description=__doc__)).publish
    model = transformers.AutoModelForCausalLM.from_pretrained(
        SMOL, dtype=torch.float32, attn_implementation="fw"
    )
    parts = manual_as_tokens(SMOL, PARTS * TOKENS).view(PARTS, 1, TOKENS)
    found = {}

    def add_row(name: str, caches: list[Any]) -> None:
        pairs = zip(parts, caches, strict=True)
        losses = [float(model(ids, labels=ids, past_key_values=cache).loss) for ids, cache in pairs]
        found[name] = math.exp(mean(losses))

    for keys, values in TYPES:
        caches = [flashway.transformers.PagedCache(TOKENS, keys, values) for _ in parts]  # type: ignore[arg-type]
        add_row(f"A `PagedCache` of {keys} keys and {values} values", caches)
    if cpu_has("int8"):
        run_in_int8(model)
        add_row("`Precision::int8`", [None] * PARTS)
    exact = found.pop(next(iter(found)))
    text = table(
        f"The rise in SmolLM2-135M's perplexity over f32, on {PARTS * TOKENS:,} tokens of Python's "
        f"manual. On {machine(cpu)}, with {instruction_set(fw.active_target())}.",
        ["Case", "Rise"],
        [[name, f"{perplexity / exact - 1:.2%}"] for name, perplexity in found.items()],
    )
    print(text)
    if cpu:
        publish("perplexity", text)


if __name__ == "__main__":
    main()
