"""flashway.attention on tensors: the operator, and how it lives with the rest of PyTorch."""

import multiprocessing

import numpy as np
import pytest
import torch
from torch.autograd import forward_ad
from torch.utils.checkpoint import checkpoint

import flashway as fw
import flashway.torch
from flashway._core.serialise import serialise
from flashway.torch import _frontend
from problems import assert_gradients, assert_near, assert_values, draw_problem, run_python


def counting(tokens, dim=1):
    """q = 0 and v[j] = j + 1, as [1, tokens, 1, dim]."""
    v = torch.arange(1.0, tokens + 1).reshape(1, tokens, 1, 1).repeat(1, 1, 1, dim)
    return torch.zeros_like(v), v


def check_problem(problem, function):
    tensors = {name: torch.tensor(x, requires_grad=True) for name, x in problem.tensors.items()}
    out, lse = problem.call(function, torch.tensor, tensors, return_lse=True)
    assert_near(out, problem.out)
    assert_near(lse, problem.lse)
    torch.autograd.backward((out, lse), (torch.tensor(problem.d_out), torch.tensor(problem.d_lse)))
    assert_gradients({name: x.grad for name, x in tensors.items()}, problem.gradients())


@pytest.mark.parametrize("seed", range(100))
def test_every_mix_of_options(seed, kernel_calls):
    with kernel_calls(2):
        check_problem(draw_problem(seed), fw.attention)


@pytest.mark.parametrize("seed", range(12))
def test_every_mix_of_options_compiles_whole(seed, kernel_calls):
    problem = draw_problem(seed)
    torch.compiler.reset()
    compiled = torch.compile(fw.attention, fullgraph=True, dynamic=True, backend="aot_eager")
    with kernel_calls(2):
        check_problem(problem, compiled)


def test_gradients_match_autograd_of_naive_attention():
    torch.manual_seed(0)
    shapes = [(2, 4, 33, 8), (2, 4, 40, 8), (2, 4, 40, 5), (4, 1, 40), (4,)]
    inputs = [(torch.randn(shape) + 1).requires_grad_() for shape in shapes]
    q, k, v, bias, sinks = inputs
    out, lse = fw.attention(q, k, v, bias=bias, sinks=sinks, layout="bhsd", return_lse=True)
    z = torch.cat(
        [q.double() @ k.double().mT / 8**0.5 + bias, sinks[:, None, None].expand(2, 4, 33, 1)], -1
    )
    naive = z.softmax(-1)[..., :-1] @ v.double(), z.logsumexp(-1)
    got, want = (
        torch.autograd.grad(o.square().sum() + s.sin().sum(), inputs)
        for o, s in ((out, lse), naive)
    )
    for pair in zip(got, want, strict=True):
        assert_near(*pair, 1e-4)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("float_out", [False, True])
def test_sixteen_bit_gradients(dtype, float_out):
    torch.manual_seed(0)
    q, k, v, d_out = (
        (torch.randn(1, 90, 2, 32) + 0.5).to(dtype).requires_grad_() for _ in range(4)
    )
    bias = torch.randn(90, 90, dtype=dtype, requires_grad=True)
    out = fw.attention(q, k, v, bias=bias, float_out=float_out)
    assert out.dtype == (torch.float32 if float_out else dtype)
    out.backward(d_out.to(out.dtype))
    for x, want in zip(
        (q, k, v, bias), fw.reference.gradients(d_out, q, k, v, bias=bias).values(), strict=True
    ):
        assert_near(x.grad, want, 3e-2)


def test_the_fake_operator_has_the_real_strides():
    def attend(q, k, v):
        return fw.attention(q.transpose(1, 2), k, v, fw.Causal()).sin()

    compiled = torch.compile(attend, fullgraph=True, dynamic=True)
    for tokens in (5, 197):
        q = torch.zeros(2, 3, tokens, 8, requires_grad=True)
        k = torch.randn(2, tokens, 3, 8, requires_grad=True)
        v = counting(tokens, 4)[1].repeat(2, 1, 3, 1).requires_grad_()
        with torch.compiler.set_stance("default" if tokens == 5 else "fail_on_recompile"):
            out = compiled(q, k, v)
        assert_near(out[1, :, 2, 3], ((torch.arange(tokens) + 2) / 2).sin(), 1e-4)
        got, want = (torch.autograd.grad(x.sum(), (q, k, v)) for x in (out, attend(q, k, v)))
        for pair in zip(got, want, strict=True):
            assert_near(*pair, 1e-3)


@pytest.mark.parametrize("is_wrapped", [False, True])
def test_a_mask_is_combined_with_a_tensor_in_compiled_code(is_wrapped):
    def attend(q, v, visible):
        mask = fw.Causal() & (fw.DenseMask(visible) if is_wrapped else visible)
        return fw.attention(q, q, v, mask)

    torch.compiler.reset()
    compiled = torch.compile(attend, fullgraph=is_wrapped, backend="aot_eager")
    assert_values(compiled(*counting(4), torch.tensor([True, False, True, True])), [1, 1, 2, 8 / 3])


class Model(torch.nn.Module):
    def forward(self, q, v, ids):
        mask = (fw.Causal() & fw.Segments(ids)) | fw.Prefix(1)
        return fw.attention(q, q, v, mask, scale=0.5, soft_cap=30.0, positions="bottom_right")


def test_export_with_any_length(tmp_path):
    tokens = {1: torch.export.Dim("tokens", min=2)}
    example = (*counting(3), torch.zeros(1, 3, dtype=torch.int32))
    exported = torch.export.export(Model(), example, dynamic_shapes=(tokens,) * 3)
    torch.export.save(exported, tmp_path / "model.pt2")
    q, v = counting(4)
    out = torch.export.load(tmp_path / "model.pt2").module()(
        q, v.requires_grad_(), torch.tensor([[0, 0, 1, 1]]).int()
    )
    assert_values(out, [1, 1.5, 2, 8 / 3])
    assert_values(torch.autograd.grad(out.sum(), v)[0], [7 / 3, 1 / 2, 5 / 6, 1 / 3])


def test_opcheck():
    q, v = (torch.randn(2, 3, 7, dim).transpose(1, 2).requires_grad_() for dim in (8, 4))
    ids = torch.zeros(2, 7, dtype=torch.int32)
    call = serialise(_frontend, q, q.detach().clone(), v, fw.Segments(ids, ids.clone()), scale=0.5)
    arguments = (call.arrays, call.code, call.reals)
    assert set(torch.library.opcheck(torch.ops.flashway.attention, arguments).values()) == {
        "SUCCESS"
    }


@pytest.mark.parametrize("way", ["reentrant", "not reentrant", "compiled"])
def test_checkpointing_drops_the_same_weights_again(way):
    def attend(v):
        def inner(v):
            return fw.attention(0 * v.detach(), 0 * v.detach(), v, dropout=0.5)

        return checkpoint(inner, v, use_reentrant=way == "reentrant")

    v = torch.eye(16).reshape(1, 16, 1, 16).requires_grad_()
    out = (torch.compile(attend, fullgraph=True) if way == "compiled" else attend)(v)
    out.backward(v.detach())
    assert 0.3 < (out == 0).float().mean() < 0.7
    assert_near(v.grad[0, :, 0], out[0, :, 0].T)


def test_a_numpy_array_may_change_before_backward():
    q, v = counting(4)
    ids = np.array([0, 0, 1, 1])
    out = fw.attention(q, q, v.requires_grad_(), fw.Causal() & fw.Segments(ids))
    ids[:] = 0
    assert_values(torch.autograd.grad(out.sum(), v)[0], [1.5, 0.5, 1.5, 0.5])


def test_dropout_follows_manual_seed():
    q, v = counting(50)
    torch.manual_seed(3)
    first, second = (fw.attention(q, q, v, dropout=0.5) for _ in range(2))
    torch.manual_seed(3)
    assert torch.equal(fw.attention(q, q, v, dropout=0.5), first) and not torch.equal(first, second)
    options = {"dropout": 0.5, "seed": 2**64 - 3}
    assert np.array_equal(
        fw.attention(q, q, v, **options), fw.attention(q.numpy(), q.numpy(), v.numpy(), **options)
    )


@pytest.mark.parametrize("function", [fw.attention, fw.torch.scaled_dot_product_attention])
def test_autocast(function):
    q, v = counting(4) if function is fw.attention else (x.transpose(1, 2) for x in counting(4))
    with torch.autocast("cpu", torch.bfloat16):
        out = function(q.requires_grad_(), q, v.bfloat16())
    out.sum().backward()
    assert out.dtype == torch.bfloat16 and q.grad.dtype == torch.float32
    assert_values(out, [2.5] * 4)


def test_vmap_with_a_shared_mask():
    k, v = counting(4)
    values = torch.stack([v, 2 * v, 3 * v])

    def attend(v):
        return fw.attention(k[:, :1], k, v, torch.tensor([True, True, False, False])).sum()

    assert_values(torch.vmap(attend)(values), [1.5, 3, 4.5])
    assert_values(torch.vmap(torch.func.grad(attend))(values), [0.5, 0.5, 0, 0] * 3)
    assert_values(
        torch.func.grad(lambda x: torch.vmap(attend)(x).sum())(values), [0.5, 0.5, 0, 0] * 3
    )
    assert_values(torch.func.jacrev(attend)(v), [0.5, 0.5, 0, 0])


def test_vmap_over_masks_and_with_dropout():
    k, v = counting(40)
    masks = torch.ones(3, 40).tril().bool()
    assert_values(torch.vmap(lambda mask: fw.attention(k[:, :1], k, v, mask))(masks), [1, 1.5, 2])
    for randomness in ("same", "different"):
        first, second = torch.vmap(
            lambda v: fw.attention(k, k, v, dropout=0.5), randomness=randomness
        )(torch.stack([v, v]))
        assert torch.equal(first, second) == (randomness == "same")


def test_inference_mode_and_negative_views():
    q, v = counting(4)
    with torch.inference_mode():
        assert_values(fw.attention(q, q, torch.complex(q, v).conj().imag), [-2.5] * 4)


def attend_to_ones():
    x = torch.from_numpy(np.ones((1, 512, 4, 64), np.float32))
    assert np.allclose(fw.attention(x, x, x).numpy(), 1)


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_child_does_not_wait_for_its_parents_threads():
    attend_to_ones()
    child = multiprocessing.get_context("fork").Process(target=attend_to_ones, daemon=True)
    child.start()
    child.join(60)
    assert child.exitcode == 0


def test_calls_run_on_pytorchs_threads_and_compile_before_any_import():
    code = """
import os, torch, flashway as fw
os.environ["FLASHWAY_NUM_THREADS"] = "a pool of our own would refuse this"
torch.set_num_threads(3)
x = torch.ones(1, 512, 4, 64)
f = torch.compile(lambda x: fw.attention(x, x, x, fw.Causal()), fullgraph=True, backend="eager")
assert torch.allclose(f(x), x) and torch.allclose(fw.attention(x, x, x), x)
print(fw.stats().calls)
"""
    assert run_python("-c", code).strip() == "2"


def test_what_cannot_be_done_is_refused():
    q, v = counting(4)
    with pytest.raises(TypeError, match="float64"):
        fw.attention(q.double(), q.double(), v.double())
    with pytest.raises(TypeError, match=r"mask.* is a PyTorch tensor"):
        fw.attention(q.numpy(), q.numpy(), v.numpy(), torch.ones(4).bool())
    with pytest.raises(ValueError, match="is on meta"):
        fw.attention(q, q.to("meta"), v)
    with torch._subclasses.FakeTensorMode(), pytest.raises(ValueError, match="q is on cuda"):
        fw.attention(*[torch.empty(1, 4, 1, 1, device="cuda")] * 3)
    with pytest.raises(NotImplementedError, match="alibi_slopes"):
        fw.attention(q, q, v, alibi_slopes=torch.ones(1, requires_grad=True))
    with pytest.raises(NotImplementedError, match="alibi_slopes"), forward_ad.dual_level():
        fw.attention(q, q, v, alibi_slopes=forward_ad.make_dual(torch.ones(1), torch.ones(1)))
    v.requires_grad_()
    with pytest.raises(ValueError, match="Pages"):
        fw.attention(q, q, v, pages=[[0]]).sum().backward()


def test_int8_is_for_forward_only():
    q = torch.randn(1, 100, 2, 32, generator=torch.Generator().manual_seed(0), requires_grad=True)
    out = fw.attention(q, q, q, fw.Causal(), precision="int8")
    assert_near(out, fw.reference.attention(q, q, q, fw.Causal()), 0.02)
    with pytest.raises(ValueError, match="forward only"):
        out.sum().backward()
