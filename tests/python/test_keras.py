"""Keras picks its back end once, so the last test runs the others again on PyTorch."""

import os

import keras
import numpy as np
import pytest

import flashway as fw
import flashway.keras
from problems import assert_near, realistic, run_python

rng = np.random.default_rng(0)
TOKENS = rng.integers(1, 20, (8, 10)) * (np.arange(10) < rng.integers(2, 11, (8, 1)))
LAYERS = {
    "multi-head": lambda **options: keras.layers.MultiHeadAttention(4, 6, **options),
    "grouped": lambda **options: keras.layers.GroupQueryAttention(6, 4, 2, **options),
}


def make_model(layer, padded=True, causal=True, **options):
    keras.utils.set_random_seed(0)
    tokens = keras.Input((10,), dtype="int32")
    x = keras.layers.Embedding(20, 8, keras.initializers.RandomNormal(0.5, 3), mask_zero=padded)(
        tokens
    )
    model = keras.Model(tokens, LAYERS[layer](**options)(x, x, use_causal_mask=causal))
    model.compile(keras.optimizers.SGD(0.1), "mse")
    return model


@pytest.mark.parametrize("layer", LAYERS)
@pytest.mark.parametrize("dropout", [0.0, 0.2])
@pytest.mark.parametrize(("padded", "causal"), [(True, True), (True, False), (False, True)])
def test_predict(layer, dropout, padded, causal, kernel_calls):
    model = make_model(layer, padded, causal, dropout=dropout)
    want = model.predict(TOKENS, verbose=0)
    with kernel_calls(1), fw.keras.activate():
        assert_near(model.predict(TOKENS, verbose=0)[TOKENS > 0], want[TOKENS > 0])
    with kernel_calls(0):
        model.predict(TOKENS, verbose=0)


@pytest.mark.parametrize("layer", LAYERS)
def test_fit(layer, kernel_calls):
    def change_of_weights():
        model = make_model(layer)
        before = model.get_weights()
        model.fit(TOKENS, np.ones((8, 10, 8)), batch_size=4, shuffle=False, verbose=0)
        return np.concatenate(
            [(a - b).ravel() for a, b in zip(model.get_weights(), before, strict=True)]
        )

    want = change_of_weights()
    with kernel_calls(), fw.keras.activate():
        assert_near(change_of_weights(), want, 1e-4)


@pytest.mark.parametrize("layer", LAYERS)
def test_fit_draws_new_dropout_each_step(layer, kernel_calls):
    def losses():
        model = make_model(layer, dropout=0.5)
        model.compile(keras.optimizers.SGD(0.0), "mse")
        return model.fit(TOKENS, np.ones((8, 10, 8)), epochs=3, shuffle=False, verbose=0).history[
            "loss"
        ]

    with kernel_calls(), fw.keras.activate():
        first = losses()
        assert len(set(first)) == 3 and losses() == first


def test_the_operation(kernel_calls):
    q, k, bias = realistic(rng, 2, 5, 4, 8), realistic(rng, 2, 7, 2, 8), realistic(rng, 2, 4, 5, 7)

    def run():
        return keras.ops.convert_to_numpy(
            keras.ops.dot_product_attention(q, k, k, bias, scale=0.1, is_causal=True)
        )

    want = run()
    with kernel_calls(1), fw.keras.activate():
        assert_near(run(), want)


def test_what_is_handed_back_is_counted():
    x = realistic(rng, 1, 3, 4, 8)
    before = fw.stats().fallbacks
    with fw.keras.activate():
        _, scores = LAYERS["multi-head"]()(x[0], x[0], return_attention_scores=True)
        LAYERS["multi-head"]()(x, x)
    assert scores.shape == (3, 4, 4, 4)
    for reason in ("return_attention_scores", "attention over several axes"):
        assert fw.stats().fallbacks[reason] > before.get(reason, 0)


def test_a_changed_hook_is_refused_with_nothing_replaced(monkeypatch):
    original = keras.layers.MultiHeadAttention._compute_attention
    monkeypatch.setattr(
        keras.layers.GroupQueryAttention, "_compute_attention", lambda self, query: None
    )
    with pytest.raises(NotImplementedError, match="changed its private _compute_attention"):
        fw.keras.activate()
    assert keras.layers.MultiHeadAttention._compute_attention is original


def test_on_pytorch(tmp_path):
    arguments = ["-m", "pytest", "-p", "no:cacheprovider", "-k", "not on_pytorch", __file__]
    run_python(*arguments, env=os.environ | {"KERAS_BACKEND": "torch"}, cwd=tmp_path)
