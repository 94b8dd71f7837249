"""T5's bucketed position bias as a table by distance, on the first layer of a pretrained model."""

import argparse

import torch
from torch import Tensor
from transformers import AutoTokenizer, T5EncoderModel
from transformers.models.t5.modeling_t5 import T5Attention

import flashway as fw


def relative_bias(layer: T5Attention) -> fw.Bias:
    """All distances beyond the largest share its bucket, which is what the table's ends do."""
    reach = layer.relative_attention_max_distance
    buckets = layer._relative_position_bucket(
        torch.arange(-reach, reach + 1),
        bidirectional=not layer.is_decoder,
        num_buckets=layer.relative_attention_num_buckets,
        max_distance=reach,
    )
    return fw.Bias.relative(layer.relative_attention_bias(buckets).T[:, None], before=reach)


def attend(layer: T5Attention, x: Tensor) -> Tensor:
    q, k, v = (part(x).unflatten(-1, (layer.n_heads, -1)) for part in (layer.q, layer.k, layer.v))
    out: Tensor = layer.o(fw.attention(q, k, v, scale=1, bias=relative_bias(layer)).flatten(2))
    return out


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=argparse.FileType(encoding="utf-8"), help="a text file")
    parser.add_argument("--model", default="google-t5/t5-small")
    arguments = parser.parse_args()
    model = T5EncoderModel.from_pretrained(arguments.model, attn_implementation="eager").eval()
    ids = AutoTokenizer.from_pretrained(arguments.model)(
        arguments.text.read(), return_tensors="pt", truncation=True, max_length=512
    ).input_ids
    first = model.encoder.block[0].layer[0]
    layer, x = first.SelfAttention, first.layer_norm(model.shared(ids)).detach()

    results = []
    for out in (layer(x)[0], attend(layer, x)):
        (d_buckets,) = torch.autograd.grad(
            out.square().mean(), layer.relative_attention_bias.weight
        )
        results.append((out.detach(), d_buckets))
    for name, want, got in zip(("output", "gradient of the buckets"), *results, strict=True):
        print(f"{name}: relative error {(got - want).norm() / want.norm():.1e}")
    print(fw.stats().calls, "calls ran on flashway")


if __name__ == "__main__":
    main()
