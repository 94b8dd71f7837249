"""jax.nn's signature, and ejKernel's."""

import inspect
import itertools
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import flashway as fw
import flashway.jax
from problems import assert_near, realistic

rng = np.random.default_rng(0)
Q, K, V = (
    jnp.asarray(realistic(rng, 2, tokens, heads, 8) / 2)
    for tokens, heads in ((19, 4), (23, 2), (23, 2))
)
BIAS = jnp.asarray(realistic(rng, 2, 4, 19, 23))
DENSE = jnp.asarray(rng.random((2, 1, 19, 23)) < 0.7) | jnp.eye(19, 23, dtype=bool)


def test_the_signature_is_jaxs():
    ours, theirs = (
        inspect.signature(x.dot_product_attention).parameters.values() for x in (fw.jax, jax.nn)
    )
    assert [(x.name, x.kind, x.default) for x in ours] == [
        (x.name, x.kind, x.default) for x in theirs
    ]


@pytest.mark.parametrize(
    "options",
    [
        {"bias": BIAS[0], "mask": DENSE, "scale": 0.2},
        {"is_causal": True, "local_window_size": 3, "scale": jnp.float32(0.4)},
        {"local_window_size": (2, 5), "mask": DENSE, "return_residual": True},
        {
            "query_seq_lengths": jnp.array([9, 19]),
            "key_value_seq_lengths": jnp.array([23, 4]),
            "is_causal": True,
        },
    ],
)
def test_dot_product_attention(options, kernel_calls):
    def run(function):
        out, pull = jax.vjp(lambda *x: function(*x, **options), Q, K, V)
        return jax.block_until_ready((out, pull(jax.tree.map(jnp.cos, out))))

    with kernel_calls(2):
        jax.tree.map(
            assert_near, run(fw.jax.dot_product_attention), run(jax.nn.dot_product_attention)
        )


def test_dot_product_attention_without_a_batch():
    results = (
        x.dot_product_attention(Q[0], K[0], V[0], return_residual=True) for x in (fw.jax, jax.nn)
    )
    jax.tree.map(assert_near, *results)


def params(q, kv):
    return SimpleNamespace(q_blocksize=q, kv_blocksize=kv)


CHOICES = [
    {"attention_mask": DENSE.astype(jnp.int32)},
    {"bias": BIAS},
    {"softmax_scale": 0.7},
    {"dropout_prob": 0.3, "dropout_seed": 5},
    {"causal": True},
    {"cum_seqlens_q": jnp.array([0, 11, 30]), "cum_seqlens_k": jnp.array([0, 20, 29])},
    {"sliding_window": (6, 2)},
    {"fwd_params": params(4, None), "bwd_params": params(8, 16), "precision": "highest"},
    {"logits_soft_cap": 1.5},
    {"softmax_aux": jnp.array([0.5, -1, 2, 1])},
    {
        "q_segment_ids": jnp.asarray(rng.integers(-1, 1, (2, 19))),
        "kv_segment_ids": jnp.asarray(rng.integers(-1, 1, (2, 23))),
    },
]


def naive(q, k, v, o):
    i, j = jnp.arange(19)[:, None], jnp.arange(23)
    z = jnp.einsum("bqhd,bkhd->bhqk", q, k.repeat(2, 2)) + o.get("bias", 0)
    z *= o.get("softmax_scale", 8**-0.5)
    if "logits_soft_cap" in o:
        z = 1.5 * jnp.tanh(z / 1.5)
    visible = o.get("attention_mask", 1) * jnp.ones_like(z)
    if "causal" in o:
        visible *= j <= i
    if "sliding_window" in o:
        visible *= (i - 6 <= j) & (j <= i + 2)
    if "cum_seqlens_q" in o:
        visible *= jnp.stack([(i < 11) & (j < 20), j < 9 + 0 * i])[:, None]
    if "q_segment_ids" in o:
        visible *= o["q_segment_ids"][:, None, :, None] == o["kv_segment_ids"][:, None, None]
    weights = jnp.exp(z) * visible
    total = weights.sum(-1, keepdims=True) + jnp.exp(o.get("softmax_aux", -jnp.inf)).sum()
    weights /= jnp.where(total > 0, total, 1)
    if "dropout_prob" in o:  # Uniform weights on the identity show the draws.
        eye = np.broadcast_to(np.eye(23, dtype=np.float32)[:, None], (2, 23, 2, 23))
        draws = fw.reference.attention(np.zeros(Q.shape, np.float32), K, eye, dropout=0.3, seed=5)
        weights *= 23 * draws.swapaxes(1, 2)
    return jnp.einsum("bhqk,bkhd->bqhd", weights, v.repeat(2, 2))


@pytest.mark.parametrize(
    "chosen", [*itertools.combinations(range(len(CHOICES)), 2), range(len(CHOICES))], ids=str
)
def test_flash_attention_takes_every_argument_with_every_other(chosen, kernel_calls):
    options = {name: value for number in chosen for name, value in CHOICES[number].items()}
    learned = {name: options.pop(name) for name in ("bias", "softmax_aux") if name in options}

    def run(function):
        out, pull = jax.vjp(function, Q, K, V, learned)
        return jax.block_until_ready((out, pull(jnp.cos(out))))

    with kernel_calls(2):
        got = run(lambda q, k, v, x: fw.jax.flash_attention(q, k, v, **x, **options))
    want = run(lambda q, k, v, x: naive(q, k, v, x | options))
    jax.tree.map(lambda *pair: assert_near(*pair, 1e-4), got, want)


def test_block_sizes_reach_each_pass():
    k = jnp.tile(K, (1, 20, 1, 1))

    def bits(**options):
        out, pull = jax.vjp(lambda q: fw.jax.flash_attention(q, k, k, **options), Q)
        return out.tobytes(), pull(out)[0].tobytes()

    plain, backward = bits(), bits(bwd_params=params(None, 16))
    assert backward[0] == plain[0] and backward[1] != plain[1]
    assert bits(fwd_params=params(None, 16))[0] != plain[0]


@pytest.mark.parametrize(
    "options",
    [
        {"normalize_output": False},
        {"logits_dtype": jnp.bfloat16},
        {"logits_soft_cap": 0.0},
        {"dropout_prob": 0.1},
        {"precision": jax.lax.DotAlgorithmPreset.F16_F16_F16},
        {"q_segment_ids": jnp.zeros((2, 19), int)},
    ],
    ids=lambda options: next(iter(options)),
)
def test_flash_attention_refuses_by_name(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        fw.jax.flash_attention(Q, K, V, **options)
