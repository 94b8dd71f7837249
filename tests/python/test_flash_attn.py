"""FlashAttention 2's functions."""

import contextlib

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from flashway import flash_attn as fa
from problems import assert_near, assert_values


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def naive(q, k, v, causal=False, window_size=(-1, -1), softcap=0.0, alibi_slopes=None):
    """One sequence, as [tokens, heads, dim]. Returns the output and lse."""
    k, v = (x.double().repeat_interleave(q.shape[1] // k.shape[1], 1) for x in (k, v))
    z = torch.einsum("qhd,khd->hqk", q.double(), k) / q.shape[-1] ** 0.5
    z = softcap * (z / softcap).tanh() if softcap else z
    ahead = torch.arange(len(k)) - torch.arange(len(q))[:, None] - (len(k) - len(q))
    if alibi_slopes is not None:
        z = z - alibi_slopes[:, None, None] * ahead.abs()
    left, right = (1000 if side < 0 else side for side in window_size)
    z = z.masked_fill((ahead < -left) | (ahead > (0 if causal else right)), -torch.inf)
    lse = z.logsumexp(-1).nan_to_num(neginf=torch.inf)
    return torch.einsum("hqk,khd->qhd", (z - lse[..., None]).exp(), v), lse


SETTINGS = [
    {},
    {"causal": True},
    {"window_size": (5, 2), "softcap": 3.0},
    {"window_size": torch.tensor([4, 9]), "causal": True},
]


@pytest.mark.parametrize("settings", SETTINGS)
@pytest.mark.parametrize(("queries", "keys"), [(20, 33), (33, 20)])
def test_plain_and_varlen(settings, queries, keys):
    q, kv, slopes = (
        torch.randn(2, queries, 4, 16),
        torch.randn(2, keys, 2, 2, 16) + 1,
        torch.rand(2, 4),
    )
    rows = [naive(q[b], *kv[b].unbind(1), alibi_slopes=slopes[b], **settings) for b in range(2)]
    outs, lses = zip(*rows, strict=True)
    options = {"alibi_slopes": slopes, "return_attn_probs": True, **settings}
    for out, lse, _ in (
        fa.flash_attn_func(q, *kv.unbind(2), **options),
        fa.flash_attn_kvpacked_func(q, kv, **options),
    ):
        assert_near(out, torch.stack(outs))
        assert_near(lse, torch.stack(lses))
    q, kv = q.flatten(0, 1), kv.flatten(0, 1)
    lengths = (torch.arange(3).int() * queries, torch.arange(3).int() * keys, queries, keys)
    pages = kv.flip(0)[:, None].unbind(2)
    for out, lse, _ in (
        fa.flash_attn_varlen_func(q, *kv.unbind(1), *lengths, **options),
        fa.flash_attn_varlen_kvpacked_func(q, kv, *lengths, **options),
        fa.flash_attn_varlen_func(
            q, *pages, *lengths, **options, block_table=torch.arange(2 * keys).flip(0).view(2, -1)
        ),
    ):
        assert_near(out, torch.cat(outs))
        assert_near(lse, torch.cat(lses, -1))


def test_qkv_packed_and_its_gradient():
    qkv = (torch.randn(30, 3, 2, 16) + 1).requires_grad_()
    want = torch.cat([naive(*part.unbind(1), causal=True)[0] for part in qkv.split(15)])
    (d_want,) = torch.autograd.grad(want.square().sum(), qkv)
    for out in (
        fa.flash_attn_qkvpacked_func(qkv.view(2, 15, 3, 2, 16), causal=True).flatten(0, 1),
        fa.flash_attn_varlen_qkvpacked_func(qkv, torch.tensor([0, 15, 30]), 15, causal=True),
    ):
        assert_near(out, want)
        assert_near(torch.autograd.grad(out.square().sum(), qkv)[0], d_want, 1e-4)


def turned(x, angles, interleaved):
    """Rotary embedding as a product of complex numbers."""
    pairs = angles.shape[-1]
    first, second = (
        (slice(0, 2 * pairs, 2), slice(1, 2 * pairs, 2))
        if interleaved
        else (slice(pairs), slice(pairs, 2 * pairs))
    )
    product = torch.complex(x[..., first], x[..., second]) * (1j * angles[:, None]).exp()
    x = x.clone()
    x[..., first], x[..., second] = product.real, product.imag
    return x


@pytest.mark.parametrize("settings", SETTINGS)
@pytest.mark.parametrize("cache", ["plain", "rows", "pages"])
@pytest.mark.parametrize("interleaved", [False, True])
def test_kvcache(settings, cache, interleaved):
    q, k, v = torch.randn(2, 3, 4, 16), torch.randn(2, 3, 2, 16), torch.randn(2, 3, 2, 16)
    caches, angles = torch.randn(2, 3, 24, 2, 16), torch.rand(24, 6) * 6
    lengths, pads, rows = (
        torch.tensor([7, 20]),
        torch.tensor([2, 0]),
        [2, 0] if cache != "plain" else [0, 1],
    )
    want_caches, want = caches.clone(), []
    for b, (row, pad, length) in enumerate(zip(rows, pads, lengths, strict=True)):
        new = slice(length, length + 3)
        want_caches[:, row, new] = torch.stack([turned(k[b], angles[new], interleaved), v[b]])
        query = turned(q[b], angles[new] if settings else angles[new][:1], interleaved)
        want.append(naive(query, *want_caches[:, row, pad : length + 3], **settings)[0])
    where = {
        "plain": {},
        "rows": {"cache_batch_idx": torch.tensor(rows).int()},
        "pages": {"block_table": torch.arange(9).view(3, 3)[rows].int()},
    }[cache]
    given = caches.view(2, 9, 8, 2, 16) if cache == "pages" else caches
    out = fa.flash_attn_with_kvcache(
        q,
        *given,
        k,
        v,
        angles.cos(),
        angles.sin(),
        lengths,
        cache_leftpad=pads,
        rotary_interleaved=interleaved,
        **where,
        **settings,
    )
    assert_near(out, torch.stack(want))
    assert_near(caches, want_caches)


def test_a_compiled_step_writes_to_the_cache():
    k_cache, v_cache = (
        torch.zeros(1, 4, 1, 1),
        torch.tensor([1, 2, torch.nan, torch.nan]).view(1, 4, 1, 1),
    )
    zero = torch.zeros(1, 1, 1, 1)
    step = torch.compile(fa.flash_attn_with_kvcache, fullgraph=True)
    for length, value, mean in ((2, 6, 3), (3, 7, 4)):
        assert_values(
            step(zero, k_cache, v_cache, zero, zero + value, cache_seqlens=torch.tensor([length])),
            [mean],
        )
    assert_values(v_cache, [1, 2, 6, 7])


@pytest.mark.parametrize(
    ("words", "change"),
    [
        ("no room", {"cache_seqlens": torch.tensor([0, 4])}),
        ("does not exist", {"block_table": torch.tensor([[0], [-1]])}),
        ("v is torch.float16", {"v": torch.ones(2, 1, 1, 8).half()}),
        ("k has shape", {"q": torch.ones(2, 1, 1, 4)}),
        ("soft_cap", {"softcap": -1.0}),
        ("cache_seqlens", {"cache_seqlens": None}),
        ("rotary_cos has no row", dict.fromkeys(["rotary_cos", "rotary_sin"], torch.ones(1, 4))),
        ("num_splits", {"num_splits": 3}),
        ("kv_begin|Lengths|lengths", {"cache_leftpad": torch.tensor([0, 3])}),
        ("page", {"block_table": torch.tensor([[7, 0], [1, 1]]), "cache_seqlens": 4}),
        ("on meta", {"alibi_slopes": torch.ones(1, device="meta")}),
    ],
)
@pytest.mark.parametrize("way", ["eager", "profiler", "dispatch mode", "compiled"])
def test_a_refused_step_writes_nothing(words, change, way):
    new, caches = torch.ones(2, 1, 1, 8), torch.zeros(2, 2, 4, 1, 8)
    arguments = {
        "q": new,
        "k_cache": caches[0],
        "v_cache": caches[1],
        "k": new,
        "v": new,
        "cache_seqlens": 1,
    }
    step = fa.flash_attn_with_kvcache
    if way == "compiled":
        torch.compiler.reset()
        step = torch.compile(step, backend="aot_eager")
    observer = {
        "profiler": torch.autograd.profiler.profile(),
        "dispatch mode": FlopCounterMode(display=False),
    }.get(way, contextlib.nullcontext())
    with pytest.raises(ValueError, match=words), observer:
        step(**{**arguments, **change})
    assert not caches.any()


def test_inductor_keeps_every_check_before_the_writes():
    torch.compiler.reset()
    step = torch.compile(fa.flash_attn_with_kvcache, fullgraph=True)
    new, turns = torch.ones(1, 1, 1, 8), torch.ones(3, 4)
    caches = torch.zeros(1, 4, 1, 8), torch.zeros(1, 4, 1, 8)
    for words, length, pad in (("no row", 3, 0), ("no row", -1, 0), ("engths", 1, 3)):
        lengths = {"cache_seqlens": torch.tensor([length]), "cache_leftpad": torch.tensor([pad])}
        with pytest.raises(ValueError, match=words):
            step(new, *caches, new, new, turns, turns, **lengths)
        assert not any(map(torch.any, caches))


def test_a_cache_from_inference_mode_is_refused_before_the_write():
    new = torch.ones(1, 1, 1, 8)
    with torch.inference_mode():
        caches = torch.zeros(2, 1, 4, 1, 8)
    with pytest.raises(ValueError, match="inference_mode"):
        fa.flash_attn_with_kvcache(new, *caches, new, new, cache_seqlens=1)
    assert not caches.any()


def test_steps_under_vmap():
    def step(*tensors):
        return fa.flash_attn_with_kvcache(*tensors, cache_seqlens=2)

    (q, k, v), caches = torch.randn(3, 2, 1, 1, 2, 8), torch.randn(2, 2, 1, 4, 2, 8)
    want = torch.stack([step(*row) for row in zip(q, *caches.clone(), k, v, strict=True)])
    assert_near(torch.vmap(step)(q, *caches, k, v), want)


def test_dropouts_mask_is_not_returned():
    with pytest.raises(NotImplementedError, match="return_attn_probs"):
        fa.flash_attn_qkvpacked_func(torch.ones(1, 2, 3, 1, 8), 0.1, return_attn_probs=True)
