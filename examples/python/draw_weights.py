"""Draws the attention weights of one head of BERT, for a sentence of yours."""

import argparse
from pathlib import Path

import torch
from matplotlib.figure import Figure
from transformers import AutoModel, AutoTokenizer

import flashway as fw
import flashway.transformers


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sentence")
    parser.add_argument("--model", default="google-bert/bert-base-uncased")
    parser.add_argument("--layer", type=int, default=2)
    parser.add_argument("--head", type=int, default=0)
    parser.add_argument("--out", type=Path, default=Path("weights.png"))
    arguments = parser.parse_args()

    tokens = AutoTokenizer.from_pretrained(arguments.model)(arguments.sentence, return_tensors="pt")
    model = AutoModel.from_pretrained(arguments.model, attn_implementation="fw")
    for name, count in (("layer", "num_hidden_layers"), ("head", "num_attention_heads")):
        if not 0 <= getattr(arguments, name) < getattr(model.config, count):
            parser.error(f"--{name} must be from 0 to {getattr(model.config, count) - 1}")
    with torch.no_grad():
        layers = model(**tokens, output_attentions=True).attentions

    words = tokens.tokens()
    figure = Figure(figsize=(2 + len(words) / 3,) * 2, layout="constrained")
    axes = figure.subplots()
    axes.imshow(layers[arguments.layer][0, arguments.head], cmap="Blues", vmin=0, vmax=1)
    axes.set_xticks(range(len(words)), words, rotation=90)
    axes.set_yticks(range(len(words)), words)
    axes.set(xlabel="key", ylabel="query", title=f"layer {arguments.layer}, head {arguments.head}")
    figure.savefig(arguments.out)
    print("wrote", arguments.out)
    print(fw.stats().calls, "calls ran on flashway")


if __name__ == "__main__":
    main()
