"""PyTorch's own signature, and activate()."""

import contextlib
import itertools
import math

import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.bias import causal_lower_right, causal_upper_left
from torch.nn.functional import scaled_dot_product_attention as theirs
from torch.utils.checkpoint import checkpoint

import flashway as fw
import flashway.torch
from flashway.torch import scaled_dot_product_attention as ours
from problems import assert_near


def activated(*arguments, **options):
    with fw.torch.activate():
        return theirs(*arguments, **options)


def check(function, tensors, share=1e-4, **options):
    """Output and gradients, against PyTorch's unfused path in float64."""

    def run(function, tensors):
        inputs = [x.detach().requires_grad_(x.is_floating_point()) for x in tensors]
        out = function(*inputs, **options)
        d_out = torch.arange(out.numel()).reshape(out.shape).cos().bfloat16().to(out.dtype)
        return [out, *torch.autograd.grad(out, [x for x in inputs if x.requires_grad], d_out)]

    with fw.torch.activate() if function is activated else contextlib.nullcontext():
        results = [run(function, tensors)]
    with sdpa_kernel(SDPBackend.MATH):
        results.append(run(theirs, [x.double() if x.is_floating_point() else x for x in tensors]))
    for got, want in zip(*results, strict=True):
        assert_near(got, want, share)


@pytest.mark.parametrize("function", [ours, activated])
@pytest.mark.parametrize(
    ("dtype", "share"), [(torch.float32, 1e-4), (torch.bfloat16, 4e-2), (torch.float16, 5e-3)]
)
def test_pytorchs_own_samples(function, dtype, share, kernel_calls):
    from torch.testing._internal.common_methods_invocations import op_db

    (info,) = (op for op in op_db if op.name == "nn.functional.scaled_dot_product_attention")
    samples = list(info.sample_inputs("cpu", dtype))
    assert len(samples) > 20
    for sample in samples:
        q, k, v = sample.input / 4, sample.args[0] / 4, sample.args[1]
        options = dict(sample.kwargs)
        mask = options.pop("attn_mask", None)
        if options.get("dropout_p"):  # The draws are our own, but their mean is not.
            with kernel_calls(1):
                out = function(q, k, torch.ones_like(v), mask, **options)
            assert out.shape == theirs(q, k, v, mask, **options).shape
            assert out.float().std() > 0.05 and abs(out.float().mean() - 1) < 0.5
            options["dropout_p"] = 0.0
        with kernel_calls(2):
            check(function, [q, k, v] if mask is None else [q, k, v, mask], share, **options)


@pytest.mark.parametrize("function", [ours, activated])
@pytest.mark.parametrize(
    ("shapes", "options"),
    [
        ([(5, 8), (7, 8), (7, 3), (5, 7)], {}),
        ([(3, 5, 8), (1, 7, 8), (7, 3), (3, 1, 7)], {"scale": -0.3}),
        ([(2, 3, 4, 5, 8), (3, 1, 7, 8), (2, 1, 4, 7, 8), (3, 1, 5, 7)], {}),
        ([(1, 1, 5, 8), (2, 4, 7, 8), (2, 4, 7, 8)], {"is_causal": True}),
        ([(2, 12, 9, 8), (2, 2, 7, 8), (2, 3, 7, 8)], {"enable_gqa": True, "is_causal": True}),
        ([(2, 6, 9, 8), (2, 2, 7, 8), (2, 2, 7, 8)], {"enable_gqa": True}),
        ([(2, 6, 9, 8), (2, 1, 7, 8), (2, 1, 7, 8)], {}),
    ],
)
def test_broadcasting(function, shapes, options, kernel_calls):
    torch.manual_seed(0)
    with kernel_calls(2):
        check(function, [torch.randn(shape) + 0.5 for shape in shapes], **options)


@pytest.mark.parametrize("axis", range(4))
@pytest.mark.parametrize("function", [ours, activated])
def test_an_empty_axis(function, axis):
    if function is activated and axis == 1 and torch.__version__ < "2.11":
        pytest.skip("PyTorch 2.10 divides by the number of heads, with the switch or without")
    x = torch.ones(2, 2, 3, 4).narrow(axis, 0, 0)
    assert function(x, x, x).shape == x.shape


@pytest.mark.parametrize("is_causal", [False, True])
@pytest.mark.parametrize("scale", [None, 0.0, 0.3])
def test_a_call_without_gradients(is_causal, scale, kernel_calls):
    q, k = torch.randn(2, 4, 3, 8), torch.randn(2, 2, 7, 8)
    options = {"is_causal": is_causal, "scale": scale, "enable_gqa": True}
    for v in (k, torch.complex(k, k).conj().imag):
        with kernel_calls(1), sdpa_kernel(SDPBackend.MATH):
            assert_near(ours(q, k, v, **options), theirs(q, k, v, **options))


@pytest.mark.parametrize("function", [ours, activated])
@pytest.mark.parametrize("requires_grad", [False, True])
def test_the_result_has_pytorchs_strides_for_any_query(function, requires_grad, kernel_calls):
    numbers, k = torch.randn(500, requires_grad=requires_grad), torch.randn(2, 3, 7, 4)
    for queries in (1, 5):
        for strides in itertools.product((0, 2, 12, 60), repeat=3):  # Expanded, overlapping, apart.
            q = numbers.as_strided((2, 3, queries, 4), (*strides, 1))
            with kernel_calls(1):
                got = function(q, k, k)
            want = theirs(q, k, k)
            assert got.stride() == want.stride(), strides
            assert_near(got, want)


def test_causal_biases_and_dropping_everything():
    q, k = torch.randn(1, 2, 3, 8), torch.randn(1, 2, 7, 8)
    for bias in (causal_lower_right(3, 7), causal_upper_left(3, 7)):
        assert_near(ours(q, k, k, bias), theirs(q, k, k, bias))
    assert not ours(q, k, k, dropout_p=1.0).any()


def test_bad_arguments_are_named():
    q, k = torch.randn(2, 4, 3, 8), torch.randn(2, 2, 3, 8)
    with pytest.raises(ValueError, match="enable_gqa"):
        ours(q, k, k)
    with pytest.raises(TypeError, match="one type"):
        ours(q, q.half(), q.half())
    with pytest.raises(ValueError, match="attn_mask has shape"):
        ours(q[0], q[0], q[0], torch.ones(5, 4, 3, 3))


def test_a_mask_of_zero_and_minus_infinity_gives_the_bits_of_a_boolean_one():
    torch.manual_seed(0)
    q = torch.randn(1, 2, 700, 16)
    ids = torch.arange(700) // 200
    visible = ids[:, None] == ids
    additive = torch.zeros(700, 700).masked_fill(~visible, -math.inf)
    for function in (ours, activated):
        assert torch.equal(function(q, q, q, additive), ours(q, q, q, visible))


@pytest.mark.parametrize("way", ["eager", "checkpoint", "compile", "func", "eval"])
@pytest.mark.parametrize("mask_rank", [2, 3])
def test_an_unedited_layer(way, mask_rank, kernel_calls):
    torch.manual_seed(0)
    layer = torch.nn.TransformerEncoderLayer(32, 4, 32, dropout=0.0, batch_first=True)
    x, mask = torch.randn(2, 20, 32, requires_grad=True), torch.randn((8, 20, 20)[-mask_rank:])

    def loss(x):
        return layer(x, mask).sin().sum()

    def run():
        if way == "func":
            return torch.func.grad(loss)(x)
        if way == "eval":
            with torch.inference_mode():
                return layer.eval()(x, mask > 1)
        if way == "checkpoint":
            return torch.autograd.grad(checkpoint(loss, x, use_reentrant=False), x)[0]
        return torch.autograd.grad(loss(x), x)[0]

    want = run()
    if way == "compile":
        torch.compiler.reset()
        loss = torch.compile(loss, fullgraph=True)
    with kernel_calls(), fw.torch.activate():
        assert_near(run(), want, 1e-4)
    assert torch.backends.mha.get_fastpath_enabled()


def test_unfused_cases_compile_when_activated(kernel_calls):
    tensors = [torch.randn(2, 2, 9, dim) for dim in (8, 8, 3)]
    with kernel_calls(2), fw.torch.activate():
        out = torch.compile(theirs, fullgraph=True)(tensors[0].requires_grad_(), *tensors[1:])
        out.sum().backward()
    assert_near(out, theirs(*tensors))


def test_backward_may_come_after_deactivation(kernel_calls):
    mask = torch.ones(5, 5).tril(-1).bool()
    with kernel_calls(1):  # Forward is ours, and backward is PyTorch's.
        check(lambda *tensors: activated(*tensors), [*torch.randn(3, 1, 2, 5, 8), mask])


def test_what_is_handed_back_is_counted_by_reason(kernel_calls):
    q = torch.randn(1, 2, 5, 8)
    want, before = theirs(q, q, q), fw.stats()
    fw.torch.activate()
    with fw.torch.activate():
        assert_near(theirs(*[q.double()] * 3), want)
        assert_near(theirs(*[q[0, 0].double()] * 3), want[0, 0])
    with sdpa_kernel(SDPBackend.MATH):
        assert_near(theirs(q, q, q), want)
    fw.torch.deactivate()
    after = fw.stats()
    added = {reason: n - before.fallbacks.get(reason, 0) for reason, n in after.fallbacks.items()}
    assert (added["float64"], added["sdpa_kernel excludes flash attention"]) == (2, 1)
    assert after.calls == before.calls
    with kernel_calls(0):
        theirs(q, q, q)
