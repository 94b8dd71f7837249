"""An NNX transformer with heads of 64 trains on a text file's paragraphs, packed into rows."""

import argparse
from pathlib import Path
from typing import Any

import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx

import flashway as fw
import flashway.flax

HEADS, DIM, ROW, ROWS_A_STEP = 2, 64, 256, 4
WIDTH = HEADS * DIM


class Block(nnx.Module):
    def __init__(self, rngs: Any) -> None:
        self.norms = nnx.List([nnx.RMSNorm(WIDTH, rngs=rngs) for _ in range(2)])
        self.qkv = nnx.LinearGeneral(WIDTH, (3, HEADS, DIM), rngs=rngs)
        self.attention = fw.flax.DotProductAttention(dropout=0.1, rngs=rngs)
        self.out = nnx.LinearGeneral((HEADS, DIM), WIDTH, axis=(-2, -1), rngs=rngs)
        self.mlp = nnx.Sequential(
            nnx.Linear(WIDTH, 2 * WIDTH, rngs=rngs),
            nnx.gelu,
            nnx.Linear(2 * WIDTH, WIDTH, rngs=rngs),
        )

    def __call__(self, x: Any, mask: fw.Mask) -> Any:
        q, k, v = jnp.unstack(self.qkv(self.norms[0](x)), axis=2)
        x += self.out(self.attention(q, k, v, mask, alibi_slopes=[0.5, 0.05]))
        return x + self.mlp(self.norms[1](x))


class Transformer(nnx.Module):
    def __init__(self, rngs: Any) -> None:
        self.embed = nnx.Embed(256, WIDTH, rngs=rngs)
        self.blocks = nnx.List([Block(rngs) for _ in range(2)])

    def __call__(self, tokens: Any, documents: Any) -> Any:
        mask = fw.Causal() & fw.Segments(documents)  # The ids are traced, and still skip tiles.
        x = self.embed(tokens)
        for block in self.blocks:
            x = block(x, mask)
        return self.embed.attend(x)


def pack(text: str) -> tuple[Any, Any]:
    """Rows of bytes, and each byte's paragraph. The last row is padded with paragraph -1."""
    paragraphs = [" ".join(part.split()).encode() for part in text.split("\n\n")]
    tokens = np.frombuffer(b"".join(paragraphs), np.uint8).astype(np.int32)
    documents = np.repeat(np.arange(len(paragraphs)), [len(part) for part in paragraphs])
    padding = (0, -len(tokens) % ROW)
    return np.pad(tokens, padding).reshape(-1, ROW), np.pad(
        documents, padding, constant_values=-1
    ).reshape(-1, ROW)


@nnx.jit
def train_step(model: Any, optimizer: Any, tokens: Any, documents: Any) -> Any:
    def loss_of(model: Any) -> Any:
        losses = optax.softmax_cross_entropy_with_integer_labels(
            model(tokens, documents)[:, :-1], tokens[:, 1:]
        )
        return losses.mean(where=(documents[:, 1:] == documents[:, :-1]) & (documents[:, 1:] >= 0))

    loss, gradients = nnx.value_and_grad(loss_of)(model)
    optimizer.update(model, gradients)
    return loss


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", type=Path, help="UTF-8 text, with an empty line between paragraphs")
    parser.add_argument("--steps", type=int, default=100)
    arguments = parser.parse_args()
    tokens, documents = pack(arguments.file.read_text(encoding="utf-8-sig"))
    if len(tokens) == 0:
        parser.error(f"{arguments.file} has no text")

    model = Transformer(nnx.Rngs(0))
    optimizer = nnx.Optimizer(model, optax.adam(3e-3), wrt=nnx.Param)
    random = np.random.default_rng(0)
    for step in range(1, arguments.steps + 1):
        rows = random.integers(len(tokens), size=ROWS_A_STEP)
        loss = train_step(model, optimizer, tokens[rows], documents[rows])
        if step == 1 or step % 20 == 0:
            print(f"step {step}: loss {loss:.2f}")
    print(f"{fw.stats().calls} calls reached flashway")


if __name__ == "__main__":
    main()
