"""A call on a kept plan gives the bits and the errors of a first call."""

import weakref
from functools import partial

import numpy as np
import pytest
import torch
from torch.nn.functional import scaled_dot_product_attention as theirs

import flashway as fw
import flashway.torch
from flashway._core import call, plans
from flashway.torch import _private
from flashway.torch import scaled_dot_product_attention as ours
from problems import assert_near


def tensors(queries=3, keys=40, dtype=torch.float32, v_dim=32):
    """[batch, heads, tokens, dim], but token-major in memory, as models have them."""
    generator = torch.Generator().manual_seed(keys)
    shapes = ((queries, 6, 32), (keys, 2, 32), (keys, 2, v_dim))
    return [
        (torch.randn(2, *shape, generator=generator) + 0.5).to(dtype).transpose(1, 2)
        for shape in shapes
    ]


def padding(keys):
    return (torch.arange(keys) >= torch.tensor([[0], [7]]))[:, None, None, :]


@pytest.fixture
def compare_ways(monkeypatch):
    """Fails if a repeated step serialises again, or differs from one that has no plans to find."""

    def compare(function, *arguments, **options):
        step = partial(function, *arguments, **options)
        step()
        with monkeypatch.context() as patch:
            patch.delattr(call.SerialisedCall, "tensor")
            repeated = torch.as_tensor(step())
        with monkeypatch.context() as patch:
            patch.setattr(plans, "_kept", {})
            first = torch.as_tensor(step())
        assert first.abs().max() > 0.1 and torch.equal(repeated, first)
        assert repeated.stride() == first.stride()
        return repeated

    return compare


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("v_dim", [32, 20])
def test_attention_follows_each_option_from_call_to_call(compare_ways, dtype, v_dim):
    for keys in (40, 41):
        q, k, v = tensors(keys=keys, dtype=dtype, v_dim=v_dim)
        for mask in (None, fw.Causal(), fw.Window.causal(5), fw.Window.causal(6), padding(keys)):
            for options in ({}, {"scale": 0.3}, {"scale": 0.2}, {"soft_cap": 1.5}):
                for positions in ("top_left", "bottom_right", fw.Positions.offset(9, 2)):
                    compare_ways(
                        fw.attention, q, k, v, mask, layout="bhsd", positions=positions, **options
                    )
        compare_ways(fw.attention, *(x.transpose(1, 2) for x in (q, k, v)))


@pytest.mark.parametrize("kind", [torch.as_tensor, np.asarray])
def test_a_plan_takes_each_calls_own_arrays(compare_ways, kind):
    for seed in (0, 1):
        torch.manual_seed(seed)
        q, k, v = (kind(torch.randn_like(x) + 0.5) for x in tensors())
        ids = kind(torch.randint(2, (40,)))
        for options in (
            {"bias": kind(torch.randn(6, 3, 40))},
            {"sinks": kind(torch.randn(6)), "alibi_slopes": kind(torch.rand(6))},
            {"lengths": fw.Lengths.padded(kv=kind(torch.randint(9, 40, (2,))))},
            {"mask": fw.Causal() & fw.Segments(ids[-3:], ids)},
            {"dropout": 0.5, "seed": kind(torch.tensor(seed))},
        ):
            options.update(layout="bhsd", positions="bottom_right")
            got = compare_ways(fw.attention, q, k, v, **options)
            assert_near(got, fw.reference.attention(q, k, v, **options), 1e-5)


def test_a_plan_for_one_array_twice_does_not_serve_two():
    q, k, v = tensors()
    for values in (k, v, k._neg_view()):
        want = theirs(q, k, values, enable_gqa=True)
        assert_near(fw.attention(q, k, values, layout="bhsd"), want, 1e-5)


def test_no_plan_keeps_what_was_drawn_or_read_from_an_array():
    q, k, v = tensors()
    assert not torch.equal(*(fw.attention(q, k, v, layout="bhsd", dropout=0.5) for _ in range(2)))
    for scale in (0.1, 0.7):
        want = theirs(q, k, v, scale=scale, enable_gqa=True)
        assert_near(ours(q, k, v, scale=torch.tensor(scale), enable_gqa=True), want, 1e-5)


def test_a_plan_follows_pytorchs_settings():
    q, k, v = tensors()
    step = partial(fw.attention, q.requires_grad_(), k, v, layout="bhsd")
    for _ in range(2):
        with torch.no_grad():
            assert not step().requires_grad
        assert step().requires_grad
        with torch.autocast("cpu"):
            assert step().dtype is torch.bfloat16
        with torch.profiler.profile() as profile:
            step()
        assert "flashway::attention" in [event.name for event in profile.events()]


def test_gradients_on_a_kept_plan_are_pytorchs(kernel_calls):
    for seed in (0, 1):
        torch.manual_seed(seed)
        inputs = [(torch.randn_like(x) + 0.5).requires_grad_() for x in tensors()]
        d_out = torch.randn(2, 6, 3, 32)

        def gradients(function, inputs=inputs, d_out=d_out):
            return torch.autograd.grad(function(*inputs, enable_gqa=True), inputs, d_out)

        want = gradients(theirs)
        with kernel_calls(4):
            found = gradients(ours)
            with fw.torch.activate():
                found += gradients(theirs)
        for got, expected in zip(found, want * 2, strict=True):
            assert_near(got, expected, 1e-5)


def test_plans_are_bounded_and_hold_no_array():
    cache = fw.PagedCache(kv_heads=2, dim=32)
    ids = [cache.add_sequence(), cache.add_sequence()]
    q, k, v = tensors()
    for number in range(300):
        fw.attention(q, k, v, layout="bhsd", scale=number / 300)
    assert 0 < len(plans._kept) <= 256
    cache.append(ids, k, v, layout="bhsd")
    cache.attend(ids, q, layout="bhsd")
    q.requires_grad_()
    ours(q, k, v, enable_gqa=True)
    with fw.torch.activate():
        theirs(q, k, v, enable_gqa=True).sum().backward()
    references = list(map(weakref.ref, (q, k, v, cache)))
    del q, k, v, cache
    assert [x() for x in references] == [None] * 4


def test_a_caches_plan_checks_a_mask_against_todays_lengths():
    q, k, v = tensors()
    cache = fw.PagedCache(kv_heads=2, dim=32)
    ids = [cache.add_sequence(), cache.add_sequence()]
    mask = fw.Segments(torch.ones(2, 3).int(), torch.ones(2, 40).int())
    cache.append(ids, k, v, layout="bhsd")
    cache.attend(ids, q, mask, layout="bhsd")
    cache.append(ids, k, v, layout="bhsd")
    with pytest.raises(ValueError, match="expected 80 ids"):
        cache.attend(ids, q, mask, layout="bhsd")


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_sdpa_and_the_switch_give_pytorchs_result(compare_ways, kernel_calls, dtype):
    q, k, v = tensors(dtype=dtype)
    hidden = torch.zeros(2, 1, 1, 40, dtype=dtype).masked_fill(~padding(40), -torch.inf)
    lowest = torch.full((3, 40), torch.finfo(dtype).min, dtype=dtype)
    for mask in (None, padding(40), hidden, lowest, torch.randn(3, 40).to(dtype)):
        for options in ({}, {"scale": 0.3}, {"is_causal": mask is None}):
            want = theirs(q, k, v, mask, enable_gqa=True, **options)
            got = compare_ways(ours, q, k, v, mask, enable_gqa=True, **options)
            with fw.torch.activate(), kernel_calls(1):
                assert torch.equal(theirs(q, k, v, mask, enable_gqa=True, **options), got)
            assert got.stride() == want.stride()
            assert_near(got, want, 1e-5 if dtype is torch.float32 else 2e-2)


def test_a_cache_follows_its_sequences_and_options(compare_ways):
    q, k, v = tensors(v_dim=20)
    cache = fw.PagedCache(kv_heads=2, dim=32, v_dim=20, max_tokens=256, keys="f32", values="f32")
    first, second = cache.add_sequence(), cache.add_sequence()
    cache.append([first, second], k[:, :, :30], v[:, :, :30], layout="bhsd")
    cache.append([second, first], *(x[:, :, 30:].flip(0).transpose(1, 2) for x in (k, v)))
    for mask in (None, fw.Causal()):
        for options in ({"layout": "bhsd"}, {"layout": "bhsd", "scale": 0.3, "soft_cap": 2.0}):
            want = fw.attention(q, k, v, mask, positions="bottom_right", **options)
            got = compare_ways(cache.attend, [first, second], q, mask, **options)
            assert_near(got, want, 1e-5)
            got = compare_ways(cache.attend, second, q[1:], mask, **options)
            assert_near(got, want[1:], 1e-5)


def test_a_value_that_only_equals_a_remembered_one_is_still_refused():
    q, k, v = tensors(queries=40)
    fw.attention(q, k, v, fw.Window(1, 0), layout="bhsd", scale=1.0)
    with pytest.raises(TypeError, match="scale is a bool"):
        fw.attention(q, k, v, fw.Window(1, 0), layout="bhsd", scale=True)
    with pytest.raises(TypeError, match="a side of Window is True"):
        fw.attention(q, k, v, fw.Window(True, 0), layout="bhsd", scale=1.0)
    with pytest.raises(TypeError, match="dropout is a bool"):
        fw.attention(q, k, v, layout="bhsd", dropout=False)
    with pytest.raises(ValueError, match="layout is 'hd'"):
        fw.attention(q, k, v, layout="hd")
    with pytest.raises(ValueError, match=r"keys|tokens|seq"):
        fw.attention(q, k, v[:, :, :9], layout="bhsd")

    cache = fw.PagedCache(kv_heads=2, dim=32, max_tokens=256)
    cache.add_sequence()
    sequence = cache.add_sequence()
    cache.append([sequence], k[:1], v[:1], layout="bhsd")
    with pytest.raises(TypeError, match="sequences has the type"):
        cache.append([np.bool_(sequence)], k[:1], v[:1], layout="bhsd")
    assert cache.length(sequence) == 40


def test_with_amx_the_switch_leaves_bfloat16_prompts_to_pytorch(monkeypatch, kernel_calls):
    monkeypatch.setattr(_private, "has_amx", True)
    monkeypatch.setattr(plans, "_kept", {})

    def with_gradient(q, k, v):
        q = q.detach().requires_grad_()
        out = theirs(q, k, v, enable_gqa=True)
        return out, *torch.autograd.grad(out.sum(), q)

    prompt = tensors(64, 64, torch.bfloat16)
    want = theirs(*prompt, enable_gqa=True), *with_gradient(*prompt)
    with fw.torch.activate():
        with fw.profile() as profile:
            got = theirs(*prompt, enable_gqa=True), *with_gradient(*prompt)
        assert all(map(torch.equal, got, want))
        assert (profile.calls, profile.fallbacks) == (0, {"a bfloat16 prompt on a CPU with AMX": 3})
        with kernel_calls(3):
            theirs(*tensors(1, 64, torch.bfloat16), enable_gqa=True)
            theirs(*tensors(64, 64), enable_gqa=True)
            ours(*prompt, enable_gqa=True)
