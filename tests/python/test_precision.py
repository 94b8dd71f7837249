"""The frameworks' own requests for less than float32, and `precision="int16"`."""

import contextlib

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch

import flashway as fw
import flashway.flax
import flashway.jax
import flashway.torch

Q, K, V = np.random.default_rng(0).normal(0.3, 1, (3, 1, 96, 2, 32)).astype(np.float32)
UNDER = {name: fw.attention(Q, K, V, precision=name) for name in ("tensor", "int16", "bf16")}

pytestmark = pytest.mark.skipif(
    np.array_equal(UNDER["tensor"], UNDER["int16"]), reason="this CPU gains nothing from int16"
)


def test_int16_is_close_and_numpy_asks_for_nothing():
    assert np.abs(UNDER["int16"] - UNDER["tensor"]).max() < 5e-4
    assert np.array_equal(fw.attention(Q, K, V), UNDER["tensor"])


@contextlib.contextmanager
def torch_precision(name):
    torch.set_float32_matmul_precision(name)
    try:
        yield
    finally:
        torch.set_float32_matmul_precision("highest")


def as_sdpa(function):
    return lambda *tensors: function(*(x.transpose(1, 2) for x in tensors)).transpose(1, 2)


def under_the_switch(*tensors):
    with flashway.torch.activate():
        return as_sdpa(torch.nn.functional.scaled_dot_product_attention)(*tensors)


@pytest.mark.parametrize(
    "way",
    [
        fw.attention,
        as_sdpa(flashway.torch.scaled_dot_product_attention),
        under_the_switch,
    ],
    ids=["attention", "sdpa", "switch"],
)
@pytest.mark.parametrize("requires_grad", [False, True])
def test_pytorchs_setting_is_followed(way, requires_grad):
    tensors = [torch.tensor(x, requires_grad=requires_grad) for x in (Q, K, V)]
    for setting, precision in (("high", "int16"), ("highest", "tensor"), ("medium", "bf16")):
        with torch_precision(setting):
            assert np.array_equal(way(*tensors).detach(), UNDER[precision]), setting


def test_compiled_code_is_never_coarser_than_the_setting():
    compiled = torch.compile(fw.attention, fullgraph=True, backend="aot_eager")
    for setting, precision in (("medium", "int16"), ("high", "int16"), ("highest", "tensor")):
        with torch_precision(setting):
            assert np.array_equal(compiled(*map(torch.tensor, (Q, K, V))), UNDER[precision])


def test_pytorchs_setting_leaves_other_types_and_a_stated_precision_alone():
    tensors = [torch.tensor(x) for x in (Q, K, V)]
    halves = [x.half() for x in tensors]
    before = fw.attention(*halves, float_out=True)
    with torch_precision("high"):
        assert torch.equal(fw.attention(*halves, float_out=True), before)
        assert np.array_equal(fw.attention(*tensors, precision="tensor"), UNDER["tensor"])


def test_int16_has_gradients():
    def gradient(precision):
        q = torch.tensor(Q, requires_grad=True)
        fw.attention(
            q, torch.tensor(K), torch.tensor(V), precision=precision
        ).square().sum().backward()
        return q.grad

    error = (gradient("int16") - gradient("tensor")).norm() / gradient("tensor").norm()
    assert 1e-5 < error < 1e-3


@pytest.mark.parametrize(
    "way",
    [
        jax.jit(fw.attention),
        flashway.jax.dot_product_attention,
        flashway.jax.flash_attention,
        flashway.flax.attention_fn,
    ],
)
def test_jaxs_setting_is_followed(way):
    for setting, precision in (
        ("tensorfloat32", "int16"),
        ("high", "int16"),
        ("highest", "tensor"),
        ("default", "tensor"),
        ("bfloat16", "bf16"),
    ):
        with jax.default_matmul_precision(setting):
            assert np.array_equal(way(*map(jnp.asarray, (Q, K, V))), UNDER[precision]), setting


@pytest.mark.parametrize("way", [flashway.jax.flash_attention, flashway.flax.attention_fn])
def test_jaxs_argument_overrides_its_setting(way):
    high, highest = jax.lax.Precision.HIGH, jax.lax.Precision.HIGHEST
    arrays = [jnp.asarray(x) for x in (Q, K, V)]
    assert np.array_equal(way(*arrays, precision=high), UNDER["int16"])
    with jax.default_matmul_precision("high"):
        for request in (highest, (high, highest)):
            assert np.array_equal(way(*arrays, precision=request), UNDER["tensor"])
