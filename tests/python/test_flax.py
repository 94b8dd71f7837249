import inspect

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen, nnx

import flashway as fw
import flashway.flax
from problems import assert_near, realistic

X = jnp.asarray(realistic(np.random.default_rng(0), 2, 3, 11, 16) / 3)
EYE = jnp.broadcast_to(jnp.eye(32)[:, None], (2, 32, 2, 32))


@pytest.mark.parametrize("x", [X, X[0], X[0, 0]], ids=["two batch axes", "one", "none"])
def test_linen_keeps_its_float_mask(x, kernel_calls):
    mask = linen.make_causal_mask(x[..., 0])

    def run(**options):
        layer = linen.MultiHeadDotProductAttention(2, use_bias=False, **options)
        weights = linen.MultiHeadDotProductAttention(2, use_bias=False).init(jax.random.key(0), x)
        return jax.block_until_ready(
            jax.value_and_grad(lambda w: jnp.sin(layer.apply(w, x, mask=mask)).sum())(weights)
        )

    with kernel_calls(2):
        jax.tree.map(assert_near, run(attention_fn=fw.flax.attention_fn), run())


@pytest.mark.parametrize("decode", [False, True])
def test_nnx(decode, kernel_calls):
    def run(**options):
        layer = nnx.MultiHeadAttention(
            4, 16, num_kv_heads=2, decode=decode, rngs=nnx.Rngs(0), **options
        )
        if not decode:
            takes_it = "is_causal" in inspect.signature(layer.__call__).parameters  # From 0.12.8.
            causal = {"is_causal": True} if takes_it else {}
            return layer(X[0], mask=jnp.ones((3, 1, 11, 11)).at[..., 0].set(0), **causal)
        layer.init_cache(X[0].shape)
        return jnp.concatenate([layer(X[0, :, n : n + 1]) for n in range(11)], 1)

    with kernel_calls(11 if decode else 1):
        assert_near(run(attention_fn=fw.flax.attention_fn), run())


@pytest.mark.parametrize("broadcast", [True, False])
def test_broadcast_dropout(broadcast):
    options = {
        "dropout_rate": 0.5,
        "dropout_rng": jax.random.key(0),
        "broadcast_dropout": broadcast,
    }
    kept = fw.flax.attention_fn(0 * EYE, EYE, EYE, **options) > 0
    assert 0.4 < kept.mean() < 0.6
    assert (kept[0] == kept[1]).all() == (kept[:, :, 0] == kept[:, :, 1]).all() == broadcast
    assert fw.flax.attention_fn(0 * EYE, EYE, EYE, **options, deterministic=True).all()


def test_sowing_the_weights_goes_back_to_flax():
    def sown(**options):
        layer = nnx.MultiHeadAttention(2, 16, decode=False, rngs=nnx.Rngs(0), **options)
        layer(X[0], sow_weights=True)
        old = linen.MultiHeadDotProductAttention(2, **options)
        weights = old.init(jax.random.key(0), X[0])
        state = old.apply(weights, X[0], sow_weights=True, mutable="intermediates")[1]
        return jax.tree.leaves((nnx.state(layer, nnx.Intermediate), state))

    before = fw.stats().fallbacks.get("sow_weights", 0)
    got = sown(attention_fn=fw.flax.attention_fn)
    assert len(got) == 2 and fw.stats().fallbacks["sow_weights"] == before + 2
    jax.tree.map(assert_near, got, sown())


def test_the_layer_takes_any_sizes_and_its_options():
    layer = fw.flax.DotProductAttention(scale=0.1, soft_cap=0.3)
    for x in (X, X[:1, :, :4, :5]):
        assert_near(layer(x, x, x), fw.reference.attention(x, x, x, scale=0.1, soft_cap=0.3))


@pytest.mark.parametrize("order", ["before_cap", "before_scale"])
def test_the_layer_keeps_its_bias_order_unless_the_call_has_one(order):
    layer = fw.flax.DotProductAttention(soft_cap=0.3, bias_order=order)
    bias = jnp.arange(9.0).reshape(3, 3) - 4
    for in_call, used in (({}, order), ({"bias_order": "after_cap"}, "after_cap")):
        want = fw.reference.attention(X, X, X, bias=bias, soft_cap=0.3, bias_order=used)
        assert_near(layer(X, X, X, bias=bias, **in_call), want)


def test_the_layer_follows_its_mode_and_its_stream():
    def make(seed):
        return fw.flax.DotProductAttention(dropout=0.5, rngs=nnx.Rngs(dropout=seed))

    @nnx.jit
    def kept(layer):
        return layer(0 * EYE, EYE, EYE) > 0

    layer = make(0)
    first, second = kept(layer), kept(layer)
    assert 0.4 < first.mean() < 0.6
    assert (first != second).any() and (first != kept(make(1))).any()
    assert (first == kept(make(0))).all()
    assert kept(nnx.view(layer, deterministic=True)).all()
    layer.eval()
    assert kept(layer).all()
    layer.train()
    assert not kept(layer).all()
    with pytest.raises(ValueError, match="rngs"):
        fw.flax.DotProductAttention(dropout=0.5)(EYE, EYE, EYE)
