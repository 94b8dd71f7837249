"""What a profile tells of attention that does not reach flashway."""

import contextlib
import io
import itertools
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn
from torch.jit._script import script  # PyTorch 2.16 has TorchScript only under these names.
from torch.jit._serialization import load, save
from torch.jit._trace import trace
from torch.nn.functional import scaled_dot_product_attention as sdpa

import flashway as fw
import flashway.torch
from problems import assert_near, run_python

WEIGHTS = "need_weights=True"


@pytest.fixture
def x():
    torch.manual_seed(0)
    return torch.randn(2, 2, 40, 16)


def test_no_switch_is_told_from_a_model_with_its_own_attention(x):
    with fw.profile() as off:
        (x @ x.mT).softmax(-1) @ x
    with fw.profile() as on, fw.torch.activate():
        (x @ x.mT).softmax(-1) @ x
    with fw.profile() as off_again:
        sdpa(x, x, x)
    assert (off.switches, on.switches, off_again.switches) == ([], ["torch"], [])
    assert "No switch was on" in str(off) and "does its own attention" in str(on)
    assert "1 calls of PyTorch's own" in str(off_again) and "activate()" in str(off_again)


def test_the_share_of_pytorchs_attention(x):
    with fw.profile() as profile:
        sdpa(x, x, x)
        time.sleep(0.05)
    assert (profile.calls, profile.fallbacks, profile.sdpa_calls) == (0, {}, 1)
    assert 0 < profile.sdpa_seconds <= profile.seconds - 0.05
    assert f"({profile.sdpa_seconds / profile.seconds:.0%}). Its switch" in str(profile)


def with_gradient(x, **options):
    x = x.detach().requires_grad_()
    out = sdpa(x, x, x, **options)
    return [out, *torch.autograd.grad(out.sin().sum(), x)]


def fast_path(x):
    layer = nn.TransformerEncoderLayer(16, 2, 16, batch_first=True).eval()
    padding = torch.arange(40) >= torch.tensor([[40], [7]])
    with torch.no_grad():
        return [layer(x[0]), nn.TransformerEncoder(layer, 1)(x[0], src_key_padding_mask=padding)]


@pytest.mark.filterwarnings("ignore:.*(nested tensors|batching rule)")
@pytest.mark.parametrize(
    ("run", "calls"),
    [
        (with_gradient, 2),
        (lambda x: with_gradient(x, dropout_p=0.3), 1),
        (torch.autocast("cpu")(with_gradient), 2),
        (torch.inference_mode()(lambda x: [sdpa(x, x, x), sdpa(x, x, x[..., :5])]), 2),
        (lambda x: [torch.func.grad(lambda x: sdpa(x, x, x[..., :5]).sum())(x)], 1),
        (lambda x: list(ThreadPoolExecutor(2).map(sdpa, *[[x] * 20] * 3)), 20),
        (fast_path, 2),
    ],
    ids=["fused", "dropout", "autocast", "inference", "torch.func", "threads", "fast path"],
)
def test_pytorchs_calls_are_counted_and_keep_their_bits(x, run, calls):
    torch.manual_seed(1)
    want = run(x)
    torch.manual_seed(1)
    with fw.profile() as profile:
        got = run(x)
    assert profile.sdpa_calls == calls
    assert all(map(torch.equal, got, want))


@pytest.mark.parametrize("v_dim", [16, 5], ids=["fused", "unfused"])
def test_tracing_is_not_counted_as_a_call(x, v_dim):
    if v_dim != 16 and torch.__version__ < (2, 16):
        pytest.xfail("with this PyTorch, a profile counts the tracing of the unfused operator")

    class Attend(nn.Module):
        def forward(self, x):
            return sdpa(x, x, x[..., :v_dim])

    torch.compiler.reset()
    with fw.profile() as profile:
        compiled = torch.compile(Attend(), fullgraph=True, backend="aot_eager")(x)
        exported = torch.export.export(Attend(), (x,)).run_decompositions()
        Attend()(x.to("meta"))
    assert profile.sdpa_calls == (v_dim == 16)  # A compiler takes the unfused operator apart.
    assert_near(compiled, Attend()(x))
    assert_near(exported.module()(x), Attend()(x))


@pytest.mark.filterwarnings("error:.*Dynamo")
def test_calls_between_compiled_graphs_are_counted(x):
    eager = torch.compiler.disable(lambda x: sdpa(x, x, sdpa(x, x, x)[..., :5]), recursive=False)
    compiled = torch.compile(lambda x: eager(x + 1) * 2, backend="eager")
    want = compiled(x)
    with fw.profile() as profile:
        assert torch.equal(compiled(x), want)
    assert profile.sdpa_calls == 2


def registered_kernels():
    names = ["flash_attention_for_cpu", "flash_attention_for_cpu_backward", "attention_math"]
    names = [f"_scaled_dot_product_{x}" for x in names] + ["_native_multi_head_attention"]
    return [torch._C._dispatch_dump(f"aten::{x}") for x in names]


@pytest.mark.parametrize("order", list(itertools.permutations(range(3))), ids=str)
def test_profiles_and_the_switch_end_in_any_order(x, order):
    before, profiles = registered_kernels(), [fw.profile(), fw.profile()]
    blocks = [profiles[0].__enter__(), fw.torch.activate(), profiles[1].__enter__()]
    own_calls = 0
    for ended, number in enumerate(order):
        sdpa(x, x, x)
        own_calls += 1 in order[:ended]
        blocks[number].__exit__(None, None, None)
        if number != 1:
            assert blocks[number].sdpa_calls == own_calls
            assert blocks[number].calls == ended + 1 - own_calls
    assert registered_kernels() == before


def test_an_error_is_pytorchs_own_and_leaves_no_timer(x):
    before = registered_kernels()
    with pytest.raises(RuntimeError, match="size"), fw.profile():
        assert registered_kernels() != before
        sdpa(x, x[..., :3], x)
    assert registered_kernels() == before


def test_a_profile_imports_no_framework_and_bears_an_old_one():
    code = """
import sys, types, flashway as fw
with fw.profile():
    pass
print({"torch", "jax", "keras"} & {*sys.modules})
sys.modules["torch"] = types.SimpleNamespace(__version__="1.13.0")
with fw.profile() as profile:
    pass
print(profile.sdpa_calls)
"""
    assert run_python("-c", code) == "set()\n0\n"


@pytest.mark.parametrize("fast", [False, True], ids=["slow path", "fast path"])
@pytest.mark.parametrize("mode", [contextlib.nullcontext(), torch.device("cpu")], ids=["", "mode"])
def test_default_multihead_attention_is_counted_once(x, fast, mode, kernel_calls):
    layer, x = nn.MultiheadAttention(16, 2, batch_first=fast).eval(), x[0]
    functions = vars(nn.functional).copy()
    with torch.no_grad(), mode:
        want = layer(x, x, x)
        with fw.profile() as profile:
            fw.torch.activate()
            got = layer(x, x, x)
            layer(x, x, x, need_weights=False)
            fw.torch.deactivate()
        with kernel_calls(0):
            layer(x, x, x)
    assert (profile.calls, profile.fallbacks) == (1, {WEIGHTS: 1})
    assert all(map(torch.equal, got, want))
    assert vars(nn.functional) == functions


def reloaded(scripted):
    file = io.BytesIO()
    save(scripted, file)
    return load(io.BytesIO(file.getvalue()))


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "convert",
    [
        lambda layer, _: reloaded(script(layer)),
        lambda layer, inputs: reloaded(trace(layer, inputs)),
        lambda layer, _: torch.compile(layer, fullgraph=True, backend="aot_eager"),
        lambda layer, inputs: torch.export.export(layer, inputs, strict=False).module(),
        lambda layer, inputs: torch.export.export(layer, inputs, strict=True).module(),
    ],
    ids=["script", "trace", "compile", "export", "strict export"],
)
def test_default_multihead_attention_still_compiles(x, convert):
    torch.compiler.reset()
    layer, inputs = nn.MultiheadAttention(16, 2), (x[0], x[1], -x[1])
    with fw.torch.activate():
        converted = convert(layer, inputs)
        results = [converted(*inputs)]
    with torch.compiler.set_stance("fail_on_recompile"):
        results.append(converted(*inputs))
    for result in results:
        for pair in zip(result, layer(*inputs), strict=True):
            assert_near(*pair)
