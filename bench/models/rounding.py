"""How far each precision moves the attention layers of pretrained models.

flashway runs int16 and int8, if the CPU has them. TF32 and bf16 products are emulated on any CPU.
"""

import argparse
from typing import Any

import matplotlib.cbook
import matplotlib.image
import torch
import transformers
from torch import Tensor

import flashway as fw
from figures import instruction_set, machine, parse_arguments, publish, table
from torch_models import SMOL, cpu_has, manual_as_tokens

FRACTION_BITS = {"TF32": 10, "bf16": 7}
COLUMNS = (*filter(cpu_has, ("int16", "int8")), *FRACTION_BITS)


def rounded(x: Tensor, fraction_bits: int) -> Tensor:
    fraction, exponent = torch.frexp(x)
    steps = 2 ** (fraction_bits + 1)
    return torch.ldexp(torch.round(fraction * steps) / steps, exponent)


def emulated(q: Tensor, k: Tensor, v: Tensor, scale: float, is_causal: bool, bits: int) -> Tensor:
    """Both products round their operands, and the softmax stays in float."""
    q, k, v = (rounded(x, bits).repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (q, k, v))
    logits = q @ k.mT * scale
    if is_causal:
        logits = logits + torch.full(logits.shape[-2:], -torch.inf).triu(1)
    return rounded(logits.softmax(-1), bits) @ v


def errors_of(name: str, inputs: Tensor, is_causal: bool) -> dict[str, list[float]]:
    """Each layer's error as a share of its output's norm, on the inputs of an exact run."""
    errors: dict[str, list[float]] = {column: [] for column in COLUMNS}

    def attend(_: Any, q: Tensor, k: Tensor, v: Tensor, *_mask: Any, **options: Any) -> Any:
        scale = options.get("scaling") or q.shape[-1] ** -0.5

        def under(precision: Any) -> Tensor:
            if precision in FRACTION_BITS:
                return emulated(q, k, v, scale, is_causal, FRACTION_BITS[precision])
            mask = fw.Causal() if is_causal else None
            return fw.attention(q, k, v, mask, layout="bhsd", scale=scale, precision=precision)

        exact = under("tensor")
        for column in COLUMNS:
            errors[column].append(float((under(column) - exact).norm() / exact.norm()))
        return exact.transpose(1, 2).contiguous(), None

    transformers.AttentionInterface.register("compared", attend)
    model = transformers.AutoModel.from_pretrained(name, dtype=torch.float32)
    model.set_attn_implementation("compared")
    model(inputs)
    return errors


def photograph() -> Tensor:
    with matplotlib.cbook.get_sample_data("grace_hopper.jpg") as file:
        pixels = torch.tensor(matplotlib.image.imread(file, "jpg"))
    photo = pixels.permute(2, 0, 1)[None] / 127.5 - 1
    return torch.nn.functional.interpolate(photo, (224, 224), mode="bilinear", antialias=True)


@torch.inference_mode()
def main() -> None:
    cpu = parse_arguments(argparse.ArgumentParser("./run rounding", description=__doc__)).publish
    rows = []
    for name, tokens, is_causal in (
        (SMOL, 1024, True),
        ("openai-community/gpt2", 1024, True),
        ("sentence-transformers/all-MiniLM-L6-v2", 512, False),
        ("google/vit-base-patch16-224", 0, False),
    ):
        inputs = manual_as_tokens(name, tokens) if tokens else photograph()
        errors = errors_of(name, inputs, is_causal).values()
        rows.append([name.split("/")[1], *(f"{max(layers):.3%}" for layers in errors)])
    text = table(
        "The largest error of any attention layer, as a share of its output's norm. Each layer "
        f"gets the inputs of an exact run. On {machine(cpu)}, "
        f"with {instruction_set(fw.active_target())}.",
        ["Model", *(f"{x}, emulated" if x in FRACTION_BITS else x for x in COLUMNS)],
        rows,
    )
    print(text)
    if cpu:
        publish("rounding", text)


if __name__ == "__main__":
    main()
