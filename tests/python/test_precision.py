"""The frameworks' own requests for less than float32, and the precisions that a call can name."""

import contextlib
import re
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from jax.lax import DotAlgorithm, DotAlgorithmPreset, Precision
from torch.fx.experimental.proxy_tensor import make_fx

import flashway as fw
import flashway.flax
import flashway.jax
import flashway.torch


def roundings_of_this_cpu():
    """The precisions that docs/api.md says round here, by what the system tells of the CPU."""
    path = Path("/proc/cpuinfo")
    facts = dict(re.findall(r"(?m)^(.+?)\s*: (.*)$", path.read_text())) if path.exists() else {}
    flags = set(facts.get("flags", facts.get("Features", "")).split())
    is_amd = facts.get("vendor_id") == "AuthenticAMD"
    if "avx512bw" in flags:
        int16 = "avx512_vnni" in flags
    else:
        int16 = "avx2" in flags and not (is_amd and int(facts["cpu family"]) < 0x19)
    bf16 = "amx_bf16" in flags or (is_amd and "avx512_bf16" in flags)
    rounds = {"int16": int16, "bf16": bf16, "int8": "avx512_vnni" in flags}
    return {name for name, does in rounds.items() if does}


ROUNDINGS = roundings_of_this_cpu()
PLAIN = np.random.default_rng(0).normal(0.3, 1, (3, 1, 128, 2, 64)).astype(np.float32)
Q, K, V = PLAIN.copy()
V[..., 0] *= 1000
K[..., 1] *= 1000
Q[..., 1] /= 1000


def needs(precision):
    return pytest.mark.skipif(precision not in ROUNDINGS, reason=f"this CPU has no {precision}")


def naive(q, k, v):
    scores = torch.einsum("bqhd,bkhd->bhqk", q.double(), k.double()) / q.shape[-1] ** 0.5
    return torch.einsum("bhqk,bkhd->bqhd", scores.softmax(-1), v.double())


def results(function, requires_grad=True, arrays=(Q, K, V)):
    """The output, and with gradients also that of V."""
    tensors = [torch.tensor(x, requires_grad=requires_grad) for x in arrays]
    out = function(*tensors)
    d_out = torch.tensor(PLAIN[0]).to(out.dtype)
    return [out.detach(), *(torch.autograd.grad(out, tensors[2], d_out) if requires_grad else ())]


def error(got, want):
    """That of the worst channel, so that a large channel cannot hide the others."""
    got, want = (np.asarray(x, np.float64).reshape(-1, 64) for x in (got, want))
    return (np.linalg.norm(got - want, axis=0) / np.linalg.norm(want, axis=0)).max()


WANT = results(naive)


def assert_exact(*got):
    for ours, theirs in zip(got, WANT, strict=False):
        assert error(ours, theirs) < 5e-6


def assert_as_bf16(*got):
    named = results(lambda *tensors: fw.attention(*tensors, precision="bf16"))
    for ours, theirs, want in zip(got, named, WANT, strict=False):
        assert np.array_equal(ours, theirs)
        assert error(ours, want) > 2e-5 or "bf16" not in ROUNDINGS


@pytest.mark.parametrize(
    ("precision", "least", "most"),
    [
        pytest.param("int16", 1e-5, 5e-4, marks=needs("int16")),
        pytest.param("int8", 4e-3, 4e-2, marks=needs("int8")),
    ],
)
def test_a_named_precision_rounds_where_the_cpu_has_it(precision, least, most):
    want = results(naive, False, PLAIN)[0]
    assert least < error(fw.attention(*PLAIN, precision=precision), want) < most


@needs("int16")
def test_int16_has_gradients():
    got = results(lambda *tensors: fw.attention(*tensors, precision="int16"), arrays=PLAIN)
    assert 1e-5 < error(got[1], results(naive, arrays=PLAIN)[1]) < 1e-3


def test_numpy_asks_for_nothing():
    assert_exact(fw.attention(Q, K, V))


@contextlib.contextmanager
def torch_precision(name):
    torch.set_float32_matmul_precision(name)
    try:
        yield
    finally:
        torch.set_float32_matmul_precision("highest")


def as_sdpa(function):
    return lambda *tensors: function(*(x.transpose(1, 2) for x in tensors)).transpose(1, 2)


pytorchs_sdpa = as_sdpa(torch.nn.functional.scaled_dot_product_attention)


def with_channels_apart(*tensors):
    """PyTorch does not fuse this, so the switch puts flashway's operator into a graph."""
    return pytorchs_sdpa(*(x.mT.contiguous().mT for x in tensors))


WAYS = {
    "attention": lambda *tensors: fw.attention(*tensors),
    "sdpa": as_sdpa(flashway.torch.scaled_dot_product_attention),
    "switch": pytorchs_sdpa,
    "unfused switch": with_channels_apart,
}


@pytest.mark.parametrize("way", ["attention", "sdpa", "switch"])
@pytest.mark.parametrize("requires_grad", [False, True])
def test_only_pytorchs_request_for_bf16_rounds(way, requires_grad, kernel_calls):
    for setting, check in (
        ("high", assert_exact),
        ("medium", assert_as_bf16),
        ("highest", assert_exact),
    ):
        with flashway.torch.activate(), torch_precision(setting), kernel_calls(1 + requires_grad):
            got = results(WAYS[way], requires_grad)
        check(*got)


def exported(function, *tensors):
    class Module(torch.nn.Module):
        def forward(self, q, k, v):
            return function(q, k, v)

    return torch.export.export(Module(), tensors).module()


RECORDERS = {
    "compile": lambda function, *_: torch.compile(function, fullgraph=True, backend="aot_eager"),
    "export": exported,
    "make_fx": lambda function, *tensors: make_fx(lambda q, k, v: function(q, k, v))(*tensors),
}


@pytest.mark.parametrize(
    ("way", "recorder"),
    [
        *((way, "compile") for way in WAYS),
        *(("attention", recorder) for recorder in ("export", "make_fx")),
    ],
)
def test_a_graph_follows_the_setting_under_which_it_runs(way, recorder, kernel_calls):
    torch.compiler.reset()
    with flashway.torch.activate(), torch_precision("medium"):
        graph = RECORDERS[recorder](WAYS[way], *map(torch.tensor, (Q, K, V)))
        for setting, check in (
            ("bf16", assert_as_bf16),
            ("ieee", assert_exact),
            ("tf32", assert_exact),
            ("bf16", assert_as_bf16),
        ):
            torch.backends.mkldnn.matmul.fp32_precision = setting
            with kernel_calls(2):
                got = results(graph)
            check(*got)


@pytest.mark.parametrize("compiles", [False, True])
def test_pytorchs_setting_leaves_other_types_and_a_stated_precision_alone(compiles):
    def both(*tensors):
        halves = fw.attention(*(x.half() for x in tensors), float_out=True)
        return halves, fw.attention(*tensors, precision="tensor")

    tensors = [torch.tensor(x) for x in (Q, K, V)]
    before, _ = both(*tensors)
    with torch_precision("medium"):
        halves, stated = (RECORDERS["compile"](both) if compiles else both)(*tensors)
    assert torch.equal(halves, before)
    assert_exact(stated)


EXACT_IN_JAX = ["default", "bfloat16", "high", "tensorfloat32", "TF32_TF32_F32", "BF16_BF16_F32_X3"]


@pytest.mark.parametrize(
    "way", [jax.jit(fw.attention), flashway.jax.dot_product_attention, flashway.flax.attention_fn]
)
def test_only_jaxs_setting_for_a_bf16_algorithm_rounds(way):
    arrays = [jnp.asarray(x) for x in (Q, K, V)]
    for setting in EXACT_IN_JAX:
        with jax.default_matmul_precision(setting):
            assert_exact(way(*arrays))
    with jax.default_matmul_precision("BF16_BF16_F32"):
        assert_as_bf16(way(*arrays))


@pytest.mark.parametrize("way", [flashway.jax.flash_attention, flashway.flax.attention_fn])
def test_jaxs_argument_overrides_its_setting(way):
    arrays = [jnp.asarray(x) for x in (Q, K, V)]
    names = ["default", "bfloat16", "fastest", "high", "bfloat16_3x", "tensorfloat32", "float32"]
    with jax.default_matmul_precision("BF16_BF16_F32"):
        for request in (*names, *Precision, (Precision.HIGH, Precision.DEFAULT)):
            assert_exact(way(*arrays, precision=request))
        assert_as_bf16(way(*arrays, precision=None))
    with pytest.raises(ValueError, match="Precision"):
        way(*arrays, precision="low")


def test_flax_takes_an_algorithm():
    def under(precision):
        return flashway.flax.attention_fn(*map(jnp.asarray, (Q, K, V)), precision=precision)

    types = (jnp.bfloat16, jnp.bfloat16, jnp.float32)
    for request in ("BF16_BF16_F32", DotAlgorithmPreset.BF16_BF16_F32, DotAlgorithm(*types)):
        assert_as_bf16(under(request))
    for request in (DotAlgorithmPreset.TF32_TF32_F32, DotAlgorithm(*types, 2, 2, 3)):
        assert_exact(under(request))
