"""The functions that stand in for those of jax.nn and Flax give what those give."""

import os
import sys
import types

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen
from jax.sharding import AxisType

import flashway as fw
import flashway.flax
import flashway.jax
from problems import assert_near, realistic, run_python

CASES = int(os.getenv("FLASHWAY_TEST_CASES", "10"))
LOWEST = np.finfo(np.float32).min
PAIRS = {
    "jax": (fw.jax.dot_product_attention, jax.nn.dot_product_attention),
    "flax": (fw.flax.attention_fn, linen.dot_product_attention),
}
Q, K, V = (jnp.asarray(realistic(np.random.default_rng(n), 2, 6, 2, 4) / 2) for n in range(3))
PADDING = np.arange(6) >= np.array([[2], [0]])
MASK = linen.make_attention_mask(PADDING, PADDING, dtype=bool)


def results_of(function, arrays, **options):
    def run(*x):
        results, pull = jax.vjp(lambda *x: function(*x, **options), *x)
        gradients = pull(jax.tree.map(lambda x: jnp.cos(x.clip(-9, 9)), results))
        return results, jnp.concatenate([x.ravel() for x in gradients])

    return jax.block_until_ready(jax.jit(run)(*arrays))


def assert_same(got, want, share=1e-4):
    assert jax.tree.map(lambda x: x.dtype, got) == jax.tree.map(lambda x: x.dtype, want)
    for pair in zip(jax.tree.leaves(got), jax.tree.leaves(want), strict=True):
        # The logsumexp of an empty row is huge, and must not set the tolerance.
        is_huge = np.abs(np.asarray(pair[1], np.float32)) > 1e30
        for part in (is_huge, ~is_huge):
            assert_near(*(np.asarray(x)[part] for x in pair), share)


def draw_call(rng, batch, kv_heads):
    queries, keys = map(int, rng.integers(2, 20, 2))
    dtype = jnp.bfloat16 if rng.random() < 0.25 else jnp.float32
    shapes = [(queries, 4), (keys, kv_heads), (keys, kv_heads)]
    arrays = [jnp.asarray(realistic(rng, *batch, *shape, 8) / 2, dtype) for shape in shapes]

    def pairs():
        shape = (*(rng.choice([1, n]) for n in (*batch, 4, queries)), keys)
        return shape[rng.integers(len(shape)) :]

    options = {}
    if rng.random() < 0.7:
        shape = pairs()
        options["mask"] = (rng.random(shape) < 0.7) & (rng.random((*shape[:-1], 1)) < 0.7)
    if rng.random() < 0.5:
        bias = realistic(rng, *pairs())
        if dtype == jnp.float32:
            bias[rng.random(bias.shape) < rng.choice([0, 0.8])] = LOWEST
        arrays.append(jnp.asarray(bias, dtype))
    return arrays, options, 6e-2 if dtype == jnp.bfloat16 else 1e-4


@pytest.mark.parametrize("seed", range(CASES))
def test_a_random_call_of_jax_nn(seed, kernel_calls):
    rng = np.random.default_rng(seed)
    arrays, options, share = draw_call(rng, (3,), int(rng.choice([1, 2, 4])))
    choices = {
        "scale": 0.2,
        "is_causal": True,
        "query_seq_lengths": rng.integers(-1, 25, 3, np.int32),
        "key_value_seq_lengths": rng.integers(-1, 25, 3, np.int32) * (rng.random(3) < 0.8),
        "local_window_size": (2, int(rng.integers(3))),
        "implementation": "xla",
        "return_residual": True,
    }
    options |= {name: value for name, value in choices.items() if rng.random() < 0.4}
    ours, theirs = PAIRS["jax"]
    with kernel_calls():
        got = results_of(ours, arrays, **options)
    assert_same(got, results_of(theirs, arrays, **options), share)


@pytest.mark.parametrize("seed", range(CASES))
def test_a_random_call_of_flax(seed, kernel_calls):
    rng = np.random.default_rng(seed)
    arrays, options, share = draw_call(rng, (3, 2)[: seed % 3], 4)
    options["force_fp32_for_softmax"] = bool(rng.random() < 0.5)
    ours, theirs = PAIRS["flax"]
    with kernel_calls():
        got = results_of(ours, arrays, **options)
    assert_same(got, results_of(theirs, arrays, **options), share)


@pytest.mark.parametrize("name", PAIRS)
@pytest.mark.parametrize("low", [LOWEST, -np.inf])
def test_a_bias_that_takes_the_visible_keys_as_low_as_the_hidden(name, low, kernel_calls):
    arrays = (Q, K, V, jnp.where(PADDING, 0, low)[:, None, None])
    options = {"mask": np.tri(6, dtype=bool)} | ({"return_residual": True} if name == "jax" else {})
    with kernel_calls():
        got = results_of(PAIRS[name][0], arrays, **options)
    assert_same(got, results_of(PAIRS[name][1], arrays, **options))


@pytest.mark.parametrize("name", PAIRS)
@pytest.mark.parametrize(
    "bias", [None, MASK, 3 * MASK.astype(jnp.int32)], ids=["none", "bool", "int"]
)
def test_padding_and_biases_of_other_types(name, bias, kernel_calls):
    with kernel_calls():
        assert_near(*(function(Q, K, V, bias, MASK) for function in PAIRS[name]))


@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit])
@pytest.mark.parametrize("bias", [(), (K[0, :, 0, 0],)], ids=["plain", "bias"])
def test_empty_rows_of_sharded_arrays(axis_type, bias, kernel_calls):
    ours, theirs = PAIRS["jax"]
    want = results_of(theirs, (Q, K, V, *bias), mask=MASK)[0]
    mesh = jax.make_mesh((2, 2), ("rows", "heads"), axis_types=(axis_type,) * 2)
    with jax.set_mesh(mesh), kernel_calls():
        arrays = jax.device_put((Q, K, V), jax.P("rows", None, "heads"))
        got = jax.jit(lambda *x: ours(*x, mask=np.asarray(MASK)))(*arrays, *bias)
        assert_near(got, want)


def test_flax_drops_the_uniform_weights_of_an_empty_row():
    eye = jnp.eye(64)[None, :, None]
    options = {"dropout_rate": 0.5, "dropout_rng": jax.random.key(0)}
    weights = fw.flax.attention_fn(eye, eye, eye, mask=jnp.zeros((64, 64)), **options)
    assert 0.4 < (weights > 0).mean() < 0.6
    assert_near(weights, (weights > 0) * 2 / 64)


def test_a_traced_scale_does_not_round_q_again(kernel_calls):
    q, k, v = 3 * jax.random.normal(jax.random.key(0), (3, 1, 256, 2, 64), jnp.bfloat16)

    def attend(scale, function=fw.jax.dot_product_attention):
        return function(q, k, v, scale=scale)

    for function in (attend, jax.jit(attend)):
        with kernel_calls(1):
            got = function(jnp.array(0.3)).block_until_ready()
        assert got.dtype == q.dtype
        assert_near(got, fw.reference.attention(q, k, v, scale=0.3), 5e-3)
    assert_near(
        *(jax.grad(lambda x, f=f: jnp.sin(f(Q, K, V, scale=x)).sum())(0.3) for f in PAIRS["jax"])
    )


@pytest.mark.parametrize("name", PAIRS)
def test_float64_goes_back_and_is_counted(name):
    before = fw.stats().fallbacks.get("float64", 0)
    with jax.enable_x64():
        x = Q.astype(jnp.float64)
        got, want = (function(x, x, x, mask=MASK) for function in PAIRS[name])
    assert got.dtype == want.dtype and fw.stats().fallbacks["float64"] == before + 1
    assert_near(got, want, 1e-6)


@pytest.mark.parametrize("name", PAIRS)
def test_forward_mode_and_second_derivatives(name, kernel_calls):
    def derivatives(function):
        def loss(x):
            return jnp.sin(function(x[0] * Q, x[1] * K, x[2] * V, mask=MASK)).sum()

        both = jax.jit(lambda x: (jax.jacfwd(loss)(x), jax.hessian(loss)(x)))
        return jax.block_until_ready(both(jnp.ones(3)))

    with kernel_calls():
        assert_same(*map(derivatives, PAIRS[name]))


@pytest.mark.parametrize("name", PAIRS)
def test_export_needs_no_kernels(name, kernel_calls):
    options = {"is_causal": True, "local_window_size": 2} if name == "jax" else {}

    def loss(function, q, bias):
        more = {"key_value_seq_lengths": (q[:, :, 0, 0] > 0).sum(1)} if name == "jax" else {}
        mask = (q[:, None, :, :1, 1] > -0.5) & (q[:, None, None, :, 0, 2] > -0.5)
        return jnp.sin(function(q, q / 2, q + 1, bias, mask, **options, **more)).sum()

    ours, theirs = PAIRS[name]
    shape = jax.export.symbolic_shape("batch, tokens, 2, 4")
    abstract = [jax.ShapeDtypeStruct(x, Q.dtype) for x in (shape, shape[1:2])]
    step = jax.jit(jax.value_and_grad(lambda *x: loss(ours, *x), (0, 1)))
    before = fw.stats().fallbacks.get("export", 0)
    exported = jax.export.export(step, platforms=("cpu", "cuda"))(*abstract)
    assert fw.stats().fallbacks["export"] > before
    arrays = (Q, K[0, :, 0, 0])
    with kernel_calls(0):
        got = jax.block_until_ready(exported.call(*arrays))
    assert_same(got, jax.jit(jax.value_and_grad(lambda *x: loss(theirs, *x), (0, 1)))(*arrays))


def test_a_call_that_jax2onnx_traces_goes_back(monkeypatch):
    """A function in a module of that name stands in for the converter, which is a large install."""
    monkeypatch.setitem(sys.modules, "jax2onnx", types.ModuleType("jax2onnx"))

    def trace():
        return str(jax.make_jaxpr(lambda q: fw.jax.dot_product_attention(q, K, V))(Q).jaxpr.eqns)

    convert = eval("lambda: trace()", {"__name__": "jax2onnx.converter", "trace": trace})
    assert "flashway_attention" in trace() and "flashway_attention" not in convert()


@pytest.mark.parametrize("wrap", [lambda function: function, jax.jit], ids=["eager", "jit"])
@pytest.mark.parametrize("function", [fw.jax.dot_product_attention, fw.attention])
def test_debug_nans_and_debug_infs(function, wrap):
    attend = wrap(lambda q: function(q, K, V, mask=MASK))
    poisoned = Q.at[1, 0, 0, 0].set(jnp.nan)
    want = jax.value_and_grad(lambda q: attend(q).sum())(Q)
    with jax.debug_nans(True), jax.debug_infs(True):
        assert_same(jax.value_and_grad(lambda q: attend(q).sum())(Q), want)
        with pytest.raises(FloatingPointError, match="nan"):
            attend(poisoned)


def test_a_serialised_executable_runs_after_the_import(tmp_path):
    compile_it = """
import pickle, jax, flashway.jax
from jax.experimental.serialize_executable import serialize
x = jax.numpy.ones((1, 4, 1, 2))
compiled = jax.jit(flashway.jax.dot_product_attention).lower(x, x, x).compile()
pickle.dump(serialize(compiled), open("executable", "wb"))
"""
    load_it = """
import pickle, jax, flashway.jax
from jax.experimental.serialize_executable import deserialize_and_load
jax.config.update("jax_num_cpu_devices", 1)  # This fails if the import has started the back end.
x = jax.numpy.ones((1, 4, 1, 2))
print(deserialize_and_load(*pickle.load(open("executable", "rb")))(x, x, 3 * x).mean())
print(flashway.stats().calls)
"""
    run_python("-c", compile_it, cwd=tmp_path)
    assert run_python("-c", load_it, cwd=tmp_path).split() == ["3.0", "1"]
