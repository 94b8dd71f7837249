"""What each type of PagedCache, and precision="int8", do to pretrained models."""

import math
from statistics import mean
from typing import Any

import matplotlib.cbook
import matplotlib.image
import torch
import transformers
from torch import Tensor

import flashway as fw
import flashway.transformers
from torch_models import SMOL, manual_as_tokens

VIT = "google/vit-base-patch16-224"
PARTS, TOKENS = 4, 2048
TYPES = (("f32", "f32"), ("bf16", "bf16"), ("int8", "int8"), ("int8", "int4"), ("int4", "int4"))


def run_in_int8(model: Any, mask: fw.Mask) -> list[float]:
    """Puts a model on int8. The list gets each later call's error, as a share of the norm."""
    errors = []

    def attend(_: Any, q: Tensor, k: Tensor, v: Tensor, *_mask: Any, **options: Any) -> Any:
        exact, rounded = (
            fw.attention(
                q, k, v, mask, layout="bhsd", scale=options["scaling"], precision=precision
            )
            for precision in ("tensor", "int8")
        )
        errors.append(float((rounded - exact).norm() / exact.norm()))
        return rounded.transpose(1, 2), None

    transformers.AttentionInterface.register("in_int8", attend)
    model.set_attn_implementation("in_int8")
    return errors


def errors_of_vit() -> list[float]:
    model = transformers.ViTForImageClassification.from_pretrained(VIT)
    errors = run_in_int8(model, fw.Full())
    with matplotlib.cbook.get_sample_data("grace_hopper.jpg") as file:
        photo = (
            torch.tensor(matplotlib.image.imread(file, "jpg")).permute(2, 0, 1)[None] / 127.5 - 1
        )
    model(torch.nn.functional.interpolate(photo, (224, 224), mode="bilinear", antialias=True))
    return errors


@torch.inference_mode()
def report() -> None:
    model = transformers.AutoModelForCausalLM.from_pretrained(
        SMOL, dtype=torch.float32, attn_implementation="fw"
    )
    parts = manual_as_tokens(SMOL, PARTS * TOKENS).view(PARTS, 1, TOKENS)
    print("| SmolLM2 | Perplexity | Rise |\n|---|--:|--:|")
    found = []

    def add_row(name: str, caches: list[Any]) -> None:
        pairs = zip(parts, caches, strict=True)
        losses = [float(model(ids, labels=ids, past_key_values=cache).loss) for ids, cache in pairs]
        found.append(math.exp(mean(losses)))
        print(f"| {name} | {found[-1]:.3f} | {found[-1] / found[0] - 1:.2%} |", flush=True)

    for keys, values in TYPES:
        caches = [flashway.transformers.PagedCache(TOKENS, keys, values) for _ in parts]  # type: ignore[arg-type]
        add_row(f"{keys} keys, {values} values", caches)
    of_smol = run_in_int8(model, fw.Causal())
    add_row('precision="int8"', [None] * PARTS)
    for name, errors in (("SmolLM2", of_smol), ("ViT", errors_of_vit())):
        print(
            f"int8's error in the layers of {name}: mean {mean(errors):.2%}, most {max(errors):.2%}"
        )


if __name__ == "__main__":
    report()
