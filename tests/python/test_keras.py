"""Keras picks its back end once, so the last test runs these again on PyTorch."""

import os
from pathlib import Path

import keras
import numpy as np
import pytest

import flashway as fw
import flashway.keras
from problems import assert_near, realistic, run_python

ON_JAX = keras.backend.backend() == "jax"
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
        assert_near(model.predict(TOKENS, verbose=0), want)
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


def as_numpy(x):
    return keras.ops.convert_to_numpy(keras.ops.cast(x, "float32"))


@pytest.mark.parametrize("dropout", [0.0, 0.1])
@pytest.mark.parametrize("head", ["GlobalAveragePooling1D", "Flatten"])
def test_padded_positions_reach_the_predictions_as_in_keras(head, dropout, kernel_calls):
    keras.utils.set_random_seed(0)
    tokens = keras.Input((8,), dtype="int32")
    x = keras.layers.Embedding(10, 8, keras.initializers.RandomNormal(0.5, 1), mask_zero=True)(
        tokens
    )
    x = x + keras.layers.MultiHeadAttention(2, 8, dropout=dropout)(x, x)
    model = keras.Model(tokens, keras.layers.Dense(3)(getattr(keras.layers, head)()(x)))
    ids = np.array([[3, 7, 9, 4, 0, 0, 0, 0]])
    want = as_numpy(model(ids))
    with fw.keras.activate(), kernel_calls(1):
        assert_near(as_numpy(model(ids)), want)


def test_batches_broadcast_and_a_bias_is_converted(kernel_calls):
    x, q = realistic(rng, 3, 5, 8), realistic(rng, 2, 5, 2, 8) / 3
    layer = keras.layers.MultiHeadAttention(2, 8, dropout=0.1)
    bias = rng.integers(-3, 3, (2, 2, 5, 5), np.int32)
    calls = [
        lambda: layer(x[:1], x),
        lambda: layer(x, x[:1]),
        lambda: keras.ops.dot_product_attention(q, q[:1], q[:1]),
        lambda: keras.ops.dot_product_attention(q, q, q, bias),
        lambda: keras.ops.dot_product_attention(q, q.astype(np.float16), q),
    ]
    wanted = [as_numpy(call()) for call in calls]
    with fw.keras.activate(), kernel_calls(len(calls)):
        for call, want in zip(calls, wanted, strict=True):
            assert_near(as_numpy(call()), want)


def test_a_scale_that_is_a_tensor_does_not_round_q_again(kernel_calls):
    q = keras.ops.cast(3 * rng.normal(size=(1, 256, 2, 64)).astype(np.float32), "bfloat16")
    k = keras.ops.flip(q, 1) * 0.5 + keras.ops.roll(q, 1, 3)
    want = fw.reference.attention(*map(as_numpy, (q, k, q)), scale=0.3)

    def attend(scale):
        return keras.ops.dot_product_attention(q, k, q, scale=scale)

    if ON_JAX:
        import jax

        attend = jax.jit(attend)
    with fw.keras.activate(), kernel_calls(1):
        assert_near(as_numpy(attend(keras.ops.convert_to_tensor(0.3))), want, 6e-3)


@keras.saving.register_keras_serializable("tests")
class Block(keras.layers.Layer):
    """It has no compute_output_shape, so Keras traces it with symbolic sizes."""

    def __init__(self, dropout, **options):
        super().__init__(**options)
        self.attention = keras.layers.MultiHeadAttention(2, 4, dropout=dropout)

    def build(self, shape):
        self.attention.build(shape, shape)

    def call(self, x):
        return x + self.attention(x, x, attention_mask=x[:, :, :1] * x[:, None, :, 0] > 0.5)

    def get_config(self):
        return {**super().get_config(), "dropout": self.attention.dropout}


def make_blocks(tokens=None):
    x = keras.Input((tokens, 8))
    return keras.Model(x, Block(0.1)(Block(0.0)(x)))


def test_a_layer_of_ones_own_is_built_and_loaded(tmp_path, kernel_calls):
    x = realistic(rng, 2, 5, 8) / 3
    with fw.keras.activate():
        model = make_blocks()
        model.save(tmp_path / "model.keras")
        loaded = keras.saving.load_model(tmp_path / "model.keras")
        with kernel_calls(2):
            got = as_numpy(loaded(x))
    assert_near(got, as_numpy(model(x)))


@pytest.mark.skipif(not ON_JAX, reason="for JAX")
def test_export_to_stablehlo(kernel_calls):
    import jax

    model, x = make_blocks(), realistic(rng, 2, 5, 8) / 3
    shape = jax.ShapeDtypeStruct(jax.export.symbolic_shape("batch, tokens, 8"), x.dtype)
    with fw.keras.activate():
        exported = jax.export.export(jax.jit(lambda x: model(x)))(shape)
    assert "flashway" not in "".join(
        line.split("loc(")[0]
        for line in exported.mlir_module().splitlines()
        if "custom_call" in line
    )
    with kernel_calls(0):
        assert_near(exported.call(x), model(x))


@pytest.mark.skipif(ON_JAX, reason="for PyTorch")
def test_export_to_onnx(tmp_path):
    import onnxruntime

    model, x = make_blocks(5), realistic(rng, 2, 5, 8) / 3
    want = as_numpy(model(x))
    before = fw.stats().fallbacks.get("export", 0)
    with fw.keras.activate():
        model.export(str(tmp_path / "model.onnx"), format="onnx", verbose=False)
    assert fw.stats().fallbacks["export"] >= before + 2
    session = onnxruntime.InferenceSession(tmp_path / "model.onnx")
    assert_near(session.run(None, {session.get_inputs()[0].name: x})[0], want)


def test_forward_mode_and_second_derivatives(kernel_calls):
    model, x = make_blocks(), realistic(rng, 2, 5, 8) / 3

    def loss(x):
        return keras.ops.sum(keras.ops.sin(model(x)))

    def derivatives():
        if ON_JAX:
            import jax

            second = jax.grad(lambda x: (jax.grad(loss)(x) ** 2).sum())
            return jax.jit(lambda x: [jax.jvp(model, (x,), (x,))[1], second(x)])(x)
        import torch

        y = torch.tensor(x, requires_grad=True)
        # PyTorch's fused attention has no second derivative.
        with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
            (first,) = torch.autograd.grad(loss(y), y, create_graph=True)
            return torch.autograd.grad(first.square().sum(), y)

    wanted = list(map(as_numpy, derivatives()))
    with fw.keras.activate(), kernel_calls():
        for got, want in zip(derivatives(), wanted, strict=True):
            assert_near(as_numpy(got), want, 1e-4)


def test_on_pytorch():
    files = [__file__, Path(__file__).with_name("test_keras_random.py")]
    arguments = ["-m", "pytest", "-p", "no:cacheprovider", "-k", "not on_pytorch", *files]
    run_python(*arguments, env=os.environ | {"KERAS_BACKEND": "torch"})
