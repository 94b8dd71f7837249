"""Forward-mode and second derivatives in PyTorch, through every entry."""

import math

import pytest
import torch
from torch.autograd import forward_ad
from torch.func import grad, hessian, jacfwd, jvp, vmap
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention as theirs

import flashway as fw
import flashway.flash_attn
import flashway.torch
from flashway._core import unfused
from problems import assert_gradients, assert_near, draw_problem


@pytest.fixture(autouse=True)
def several_chunks(monkeypatch):
    monkeypatch.setattr(unfused, "_PAIRS_IN_A_CHUNK", 1)


@pytest.mark.parametrize("seed", range(40))
def test_the_slow_path_agrees_with_the_kernels_for_every_mix_of_options(seed):
    """A tangent is the gradient's transpose, and a second derivative is its difference quotient."""
    problem = draw_problem(seed)
    names, dropout = list(problem.tensors), {"dropout": 0.3, "seed": seed} if seed % 2 else {}
    inputs = tuple(torch.tensor(x) for x in problem.tensors.values())
    torch.manual_seed(seed)
    steps = tuple(torch.randn_like(x) for x in inputs)
    cotangents = torch.tensor(problem.d_out), torch.tensor(problem.d_lse)

    def attend(*inputs):
        tensors = dict(zip(names, inputs, strict=True))
        return problem.call(fw.attention, torch.tensor, tensors, return_lse=True, **dropout)

    def exact_gradients(distance):
        moved = {
            n: (x + distance * s).numpy() for n, x, s in zip(names, inputs, steps, strict=True)
        }
        given = {"d_out": problem.d_out, "d_lse": problem.d_lse, **dropout}
        return problem.call(fw.reference.gradients, lambda x: x, moved, **given)

    tangents = jvp(attend, inputs, steps)[1]
    terms = [g * s.numpy() for g, s in zip(exact_gradients(0).values(), steps, strict=True)]
    size = math.sqrt(sum((x**2).sum() for x in terms))
    got = sum((t * c).sum() for t, c in zip(tangents, cotangents, strict=True))
    assert abs(got - sum(x.sum() for x in terms)) <= 1e-3 * size

    leaves = [x.clone().requires_grad_() for x in inputs]
    first = torch.autograd.grad(attend(*leaves), leaves, cotangents, create_graph=True)
    assert_gradients(dict(zip(names, first, strict=True)), exact_gradients(0))
    second = torch.autograd.grad(first, leaves, steps)
    above, below = exact_gradients(2**-8), exact_gradients(-(2**-8))
    quotients = [(above[name] - below[name]) * 2**7 for name in names]
    largest = max(abs(x).max() for x in quotients)
    for got, want in zip(second, quotients, strict=True):
        assert abs(got.numpy() - want).max() <= max(2e-3 * abs(want).max(), 1e-4 * largest)


def through_attention(x):
    return fw.attention(x, x, x, fw.Causal(), layout="bhsd")


def through_flash_attn(x):
    x = x.transpose(1, 2)
    return fw.flash_attn.flash_attn_func(x, x, x, causal=True).transpose(1, 2)


def through_our_sdpa(x):
    return fw.torch.scaled_dot_product_attention(x, x, x, is_causal=True)


def through_pytorchs(x):
    return theirs(x, x, x, is_causal=True)


def with_dual_tensors(f, x):
    with forward_ad.dual_level():
        return forward_ad.unpack_dual(f(forward_ad.make_dual(x, x.cos()))).tangent


def by_autograd(f, x, order):
    x = x.clone().requires_grad_()
    result = f(x)
    for _ in range(order):
        (result,) = torch.autograd.grad(result.sin().sum(), x, create_graph=True)
    return result


WAYS = {
    "jvp": lambda f, x: jvp(f, (x,), (x.cos(),))[1],
    "dual tensors": with_dual_tensors,
    "second by autograd": lambda f, x: by_autograd(f, x, 2),
    "third by autograd": lambda f, x: by_autograd(f, x, 3),
    "grad of grad": lambda f, x: grad(lambda x: grad(f)(x).square().sum())(x),
    "hessian": lambda f, x: hessian(f)(x),
    "jacfwd twice": lambda f, x: jacfwd(jacfwd(f))(x),
    "grad of jvp": lambda f, x: grad(lambda x: jvp(f, (x,), (x.cos(),))[1])(x),
    "vmap of jvp": lambda f, x: vmap(lambda x: jvp(f, (x,), (x.cos(),))[1])(torch.stack([x, -x])),
}


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize(
    "entry", [through_attention, through_flash_attn, through_our_sdpa, through_pytorchs]
)
def test_each_way_to_differentiate(entry, way, kernel_calls):
    x = torch.randn(1, 1, 18, 2, generator=torch.Generator().manual_seed(0)) + 0.5
    with sdpa_kernel(SDPBackend.MATH):
        want = WAYS[way](lambda x: through_pytorchs(x).sin().sum(), x.double())
    with kernel_calls(), fw.torch.activate():
        assert_near(WAYS[way](lambda x: entry(x).sin().sum(), x), want, 2e-4)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("way", ["jvp", "grad of grad", "hessian"])
def test_sixteen_bit_derivatives(dtype, way):
    x = (torch.randn(1, 1, 18, 2, generator=torch.Generator().manual_seed(0)) + 0.5).to(dtype)
    got, want = (WAYS[way](lambda x: through_attention(x).sum(), y) for y in (x, x.float()))
    assert got.dtype == dtype
    assert_near(got, want, 0.05)


def test_a_nan_in_one_document_stays_out_of_the_others_tangents():
    x = torch.randn(1, 20, 2, 4)
    mask = fw.Segments(torch.arange(20) // 10)

    def tangent(x):
        return jvp(lambda x: fw.attention(x, x, x, mask), (x,), (torch.ones_like(x),))[1]

    poisoned = x.clone()
    poisoned[0, 15] = math.nan
    assert_near(tangent(poisoned)[0, :10], tangent(x)[0, :10])
    assert tangent(poisoned)[0, 10:].isnan().all()


def test_a_gradient_penalty_through_a_layer_with_dropout(kernel_calls):
    torch.manual_seed(0)
    layer = torch.nn.TransformerEncoderLayer(8, 2, 8, dropout=0.2, activation="gelu")
    x, step, direction = torch.randn(3, 20, 1, 8)

    def penalty(x):
        torch.manual_seed(1)
        (slope,) = torch.autograd.grad((layer(x) * direction).sum(), x, create_graph=True)
        return slope.square().sum()

    with kernel_calls(), fw.torch.activate():
        (got,) = torch.autograd.grad(penalty(x.requires_grad_()), x)
        quotient = (penalty(x + 0.01 * step) - penalty(x - 0.01 * step)) / 0.02
    assert_near((got * step).sum(), quotient, 1e-2)


def test_derivatives_save_nothing_for_each_pair():
    x = torch.randn(1, 200, 1, 2, requires_grad=True)
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
        (first,) = torch.autograd.grad(fw.attention(x, x, x).sin().sum(), x, create_graph=True)
    assert first.requires_grad and max(t.numel() for t in saved) <= x.numel()


@pytest.mark.parametrize("transform", [grad, lambda f: vmap(grad(f))], ids=["grad", "vmap of grad"])
@pytest.mark.parametrize("entry", [through_attention, through_our_sdpa, through_pytorchs])
def test_torch_func_compiles_whole(entry, transform, kernel_calls):
    def loss(x):
        return entry(x.reshape(-1, 2, 9, 4)).sin().sum()

    x = torch.randn(3, 2, 9, 4)
    want = grad(lambda x: through_pytorchs(x).sin().sum())(x)
    torch.compiler.reset()
    with kernel_calls(), fw.torch.activate():
        compiled = torch.compile(transform(loss), fullgraph=True, backend="aot_eager")
        assert_near(compiled(x), want, 1e-4)
