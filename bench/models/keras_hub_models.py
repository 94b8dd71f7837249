"""KerasHub's Gemma on JAX, with the switch and without."""

from collections.abc import Callable
from typing import Any

import jax
import keras
import keras_hub
import numpy as np

import flashway as fw
import flashway.keras
from contests import Contest, Way

TYPES = {"f32": "float32", "bf16": "bfloat16"}
TOKENS, NEW_TOKENS, WORDS = 2048, 32, 1024
IDS = np.random.default_rng(0).integers(1, WORDS, (1, TOKENS), np.int32)


def _gemma(element_type: str) -> Any:
    """Six layers as in Gemma 3 270M, five of them with a window, and a vocabulary of only 1024."""
    keras.utils.set_random_seed(0)
    backbone = keras_hub.models.Gemma3Backbone(
        vocabulary_size=WORDS,
        image_size=None,
        num_layers=6,
        num_query_heads=4,
        num_key_value_heads=1,
        head_dim=256,
        hidden_dim=640,
        intermediate_dim=2048,
        use_post_ffw_norm=True,
        use_post_attention_norm=True,
        use_sliding_window_attention=True,
        sliding_window_size=512,
        dtype=TYPES[element_type],
    )
    return keras_hub.models.Gemma3CausalLM(backbone=backbone, preprocessor=None)


def _contest(step: Callable[..., Any], *arguments: Any) -> Contest:
    """A switch empties JAX's caches, so both ways are compiled ahead of time."""

    def way() -> Way:
        compiled = jax.jit(step).lower(*arguments).compile()
        return lambda: np.asarray(jax.block_until_ready(compiled(*arguments))[0], np.float32)

    theirs = way()
    with fw.keras.activate():
        return Contest(theirs, way())


def _values(variables: list[Any]) -> list[Any]:
    return [variable.value for variable in variables]


def gemma_generate(element_type: str) -> Contest:
    """What `generate()` compiles: a prompt of 2016 tokens, then 32 greedy steps."""
    model = _gemma(element_type)
    model.compile(sampler="greedy")

    def generate(values: list[Any], prompt: dict[str, Any]) -> Any:
        with keras.StatelessScope(list(zip(model.variables, values, strict=True))):
            return [model.generate_step(prompt)["token_ids"][:, -NEW_TOKENS:]]

    prompted = np.arange(TOKENS)[None] < TOKENS - NEW_TOKENS
    prompt = {"token_ids": IDS * prompted, "padding_mask": prompted}
    return _contest(generate, _values(model.variables), prompt)


def gemma_train(element_type: str) -> Contest:
    """What `fit()` compiles: one step of Adam on 2048 tokens."""
    model = _gemma(element_type)
    model.compile(keras.optimizers.Adam(), weighted_metrics=None)
    batch = ({"token_ids": IDS, "padding_mask": np.ones_like(IDS)}, np.roll(IDS, -1, 1))
    model.train_on_batch(*jax.tree.map(lambda x: x[:, :2], batch))  # It makes the variables.
    groups = (
        model.trainable_variables,
        model.non_trainable_variables,
        model.optimizer.variables,
        model.metrics_variables,
    )

    def train(state: Any, batch: Any) -> Any:
        logs, state = model.train_step(state, batch)
        # Adam's first moment of the embedding holds a gradient that has crossed every layer.
        return state[2][2], logs, state

    state = [_values(group) for group in groups]
    state[2] = [0 * x if x.ndim else x for x in state[2]]
    return _contest(train, tuple(state), batch)
