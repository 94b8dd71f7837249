"""The rows of docs/porting.md for PyTorch, jax.nn and Keras, against those libraries."""

import jax
import keras
import numpy as np
import pytest
import torch

random = np.random.default_rng(1)
Q, K, V, BIAS = (
    random.standard_normal(shape).astype(np.float32)
    for shape in ((2, 5, 4, 8), (2, 9, 2, 8), (2, 9, 2, 8), (2, 4, 5, 9))
)
MASK = (random.random((2, 1, 5, 9)) < 0.6) | np.eye(5, 9, dtype=bool)

# Each row: the library's arguments, then flashway's. The bridge's positions are top left.
COMMON_ROWS = [
    ({}, {}),
    ({"scale": 0.7}, {"scale": 0.7}),
    ({"is_causal": True}, {"causal": True}),
]
JAX_AND_KERAS_ROWS = [
    *COMMON_ROWS,
    ({"bias": BIAS}, {"bias": BIAS}),
    ({"mask": MASK}, {"dense": MASK.astype(int)}),
]


def assert_same(ours, theirs):
    np.testing.assert_allclose(ours, theirs, atol=1e-5)


@pytest.mark.parametrize(
    ("theirs", "ours"),
    [
        *COMMON_ROWS,
        ({"attn_mask": torch.tensor(BIAS)}, {"bias": BIAS}),
        ({"attn_mask": torch.tensor(MASK)}, {"dense": MASK.astype(int)}),
    ],
)
def test_pytorch(flashway, theirs, ours):
    inputs = [torch.tensor(array).transpose(1, 2) for array in (Q, K, V)]
    out = torch.nn.functional.scaled_dot_product_attention(*inputs, enable_gqa=True, **theirs)
    assert_same(flashway(Q, K, V, **ours)["out"], out.transpose(1, 2))


@pytest.mark.parametrize(
    ("theirs", "ours"),
    [
        *JAX_AND_KERAS_ROWS,
        ({"local_window_size": 2}, {"window": [2, 2]}),
        ({"local_window_size": (3, 1)}, {"window": [3, 1]}),
        (
            {"query_seq_lengths": np.int32([5, 2]), "key_value_seq_lengths": np.int32([4, 9])},
            {"q_lengths": np.int32([5, 2]), "kv_lengths": np.int32([4, 9])},
        ),
    ],
)
def test_jax(flashway, theirs, ours):
    assert_same(flashway(Q, K, V, **ours)["out"], jax.nn.dot_product_attention(Q, K, V, **theirs))


@pytest.mark.parametrize(("theirs", "ours"), JAX_AND_KERAS_ROWS)
def test_keras(flashway, theirs, ours):
    out = keras.ops.dot_product_attention(Q, K, V, **theirs)
    assert_same(flashway(Q, K, V, **ours)["out"], out)


@pytest.mark.parametrize("attend", [jax.nn.dot_product_attention, keras.ops.dot_product_attention])
def test_an_empty_row_is_their_mean_and_our_zero(flashway, attend):
    nothing = np.zeros_like(MASK)
    assert_same(attend(Q, K, V, mask=nothing)[:, 0], V.mean(1).repeat(2, 1))
    assert not flashway(Q, K, V, dense=nothing.astype(int))["out"].any()
