"""Random Keras programs give the same results and gradients with the switch off and on."""

import os

import keras
import numpy as np
import pytest

import flashway as fw
import flashway.keras
from problems import assert_near, realistic

ON_JAX = keras.backend.backend() == "jax"
CASES = int(os.getenv("FLASHWAY_TEST_CASES", "10" if ON_JAX else "100"))
TOLERANCE = {"float32": 1e-4, "bfloat16": 6e-2, "float16": 1e-2}


def draw_mask(rng, *shape):
    """Some of its rows are empty."""
    return (rng.random(shape) < 0.7) & (rng.random((*shape[:-1], 1)) < 0.7)


def draw_layer(rng, dtype, batch, queries, keys):
    options = {"dropout": float(rng.choice([0, 0.1])), "dtype": dtype}
    if rng.random() < 0.3:
        options["sliding_window"] = 3
    options["use_gate"] = bool(rng.random() < 0.3)
    layer = (
        keras.layers.MultiHeadAttention(2, 4, **options)
        if rng.random() < 0.5
        else keras.layers.GroupQueryAttention(4, 4, int(rng.choice([1, 2])), **options)
    )
    masks = {
        "query_mask": rng.random((batch, queries)) < 0.7,
        "value_mask": np.arange(keys) < rng.integers(0, keys + 1, (batch, 1)),
        "attention_mask": draw_mask(rng, batch, queries, keys).astype(
            rng.choice(["bool", "int32"])
        ),
        "use_causal_mask": True,
    }
    chosen = {name: mask for name, mask in masks.items() if rng.random() < 0.4}
    arrays = [realistic(rng, batch, tokens, 8) / 2 for tokens in (queries, keys)]
    layer.build(*(x.shape for x in arrays))
    return lambda x, y: layer(x, y, **chosen), arrays


def draw_operation(rng, dtype, batch, queries, keys):
    kv_heads = int(rng.choice([1, 2, 4]))
    arrays = [realistic(rng, batch, queries, 4, 8) / 2]
    arrays += [realistic(rng, batch, keys, kv_heads, 8) / 2 for _ in "kv"]
    pairs = (rng.choice([1, batch]), rng.choice([1, 4]), queries, keys)[rng.integers(3) :]
    options = {"is_causal": bool(rng.random() < 0.4), "scale": rng.choice([None, 0.2])}
    if rng.random() < 0.6:
        options["mask"] = draw_mask(rng, *pairs)
    # On PyTorch, a bias goes with no mask, and in Keras 3.15 not with is_causal.
    if rng.random() < 0.5 and (ON_JAX or not ("mask" in options or options["is_causal"])):
        arrays.append(realistic(rng, *pairs))
    return lambda *x: keras.ops.dot_product_attention(*x, **options), arrays


def results_of(function, arrays, dtype):
    """The output, and the gradients of all the arrays as one."""
    arrays = [keras.ops.cast(x, dtype) for x in arrays]
    if ON_JAX:
        import jax

        def run(*x):
            out, pull = jax.vjp(function, *x)
            return out, pull(keras.ops.cos(out))

        out, gradients = jax.jit(run)(*arrays)
    else:
        import torch

        # For an empty row, PyTorch's fused backward is too large by the number of keys.
        with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
            out = function(*(x.requires_grad_() for x in arrays))
        gradients = torch.autograd.grad(out, arrays, out.detach().cos())
    joined = keras.ops.concatenate([keras.ops.reshape(x, (-1,)) for x in gradients])
    return str(out.dtype), [
        keras.ops.convert_to_numpy(keras.ops.cast(x, "float32")) for x in (out, joined)
    ]


@pytest.mark.parametrize("seed", range(CASES))
def test_a_random_program(seed, kernel_calls):
    rng = np.random.default_rng(seed)
    keras.utils.set_random_seed(seed)
    # On a CPU, jax.nn's attention refuses float16.
    dtype = str(rng.choice(["float32", "float32", "bfloat16", "float32" if ON_JAX else "float16"]))
    sizes = map(int, rng.integers([1, 1, 2], [4, 20, 20]))
    function, arrays = (draw_layer, draw_operation)[seed % 2](rng, dtype, *sizes)
    want_type, wanted = results_of(function, arrays, dtype)
    with fw.keras.activate(), kernel_calls():
        got_type, found = results_of(function, arrays, dtype)
    assert got_type == want_type
    for got, want in zip(found, wanted, strict=True):
        assert_near(got, want, TOLERANCE[dtype])
