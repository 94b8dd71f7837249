"""A Keras model learns to count, then generates in one compiled loop with a traced padding mask."""

import os
from typing import Any

os.environ["KERAS_BACKEND"] = "jax"

import jax
import jax.numpy as jnp
import keras
import numpy as np

import flashway as fw
import flashway.keras

TOKENS, DIGITS = 12, 9  # The digits are 1 to 9, and 0 is padding.


def make_model() -> Any:
    """Nothing in it knows of flashway."""
    tokens = keras.Input((TOKENS,), dtype="int32")
    x = keras.layers.Embedding(DIGITS + 1, 32, mask_zero=True)(tokens)
    x = x + keras.layers.MultiHeadAttention(2, 16, dropout=0.1)(x, x, use_causal_mask=True)
    return keras.Model(tokens, keras.layers.Dense(DIGITS + 1)(x))


def generate(model: Any, prompts: Any) -> Any:
    """Fills each row's padding. The mask changes at each step, and nothing compiles again."""

    def append(tokens: Any) -> Any:
        rows, lengths = jnp.arange(len(tokens)), (tokens != 0).sum(1)
        following = model(tokens)[rows, lengths - 1, 1:].argmax(-1) + 1
        return tokens.at[rows, lengths].set(following, mode="drop")

    return jax.jit(lambda start: jax.lax.while_loop(lambda x: (x == 0).any(), append, start))(
        prompts
    )


def main() -> None:
    keras.utils.set_random_seed(0)
    fw.keras.activate()
    counting = (np.arange(DIGITS)[:, None] + np.arange(TOKENS + 1)) % DIGITS + 1
    data = counting.repeat(40, 0)
    model = make_model()
    model.compile(
        keras.optimizers.Adam(0.02), keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    )
    model.fit(data[:, :-1], data[:, 1:], batch_size=9, verbose=0)

    prompts = np.zeros((2, TOKENS), np.int32)
    prompts[0, :1], prompts[1, :3] = [7], [2, 3, 4]
    before = fw.stats().calls
    print(generate(model, prompts).tolist())
    print(f"{fw.stats().calls - before} calls reached flashway")


if __name__ == "__main__":
    main()
