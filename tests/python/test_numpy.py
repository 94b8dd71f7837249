"""flashway.attention on NumPy arrays, and the tools."""

import os
import threading
import time
import tracemalloc

import ml_dtypes
import numpy as np
import pytest

import flashway as fw
from problems import assert_near, assert_values, draw_problem, realistic

rng = np.random.default_rng(0)
Q, K, V = (realistic(rng, 2, 70, heads, 24) for heads in (4, 2, 2))


@pytest.mark.parametrize("seed", range(200))
def test_every_mix_of_options(seed):
    problem = draw_problem(seed)
    for function, share in ((fw.attention, 2e-5), (fw.reference.attention, 1e-6)):
        out, lse = problem.call(function, np.asarray, problem.tensors, return_lse=True)
        assert_near(out, problem.out, share)
        assert_near(lse, problem.lse, share)


def test_the_reference_keeps_float64():
    v = np.array([1, 2**-30, 0], np.float32).reshape(1, 3, 1, 1)
    assert fw.reference.attention(0 * v, 0 * v, v)[0, 0, 0, 0] == pytest.approx(
        (1 + 2**-30) / 3, rel=1e-14
    )


@pytest.mark.parametrize(("dtype", "share"), [(ml_dtypes.bfloat16, 1e-2), (np.float16, 1e-3)])
def test_sixteen_bit_types(dtype, share):
    q, k, v = (x.astype(dtype) for x in (Q, K, V))
    want = fw.reference.attention(q, k, v)
    for out, expected in (
        (fw.attention(q, k, v), dtype),
        (fw.attention(q, k, v, float_out=True), np.float32),
        (fw.attention(q.astype(np.float32), k, v), np.float32),
    ):
        assert out.dtype == expected
        assert_near(out, want, share)


def test_any_strides_and_either_layout():
    want = fw.attention(Q, K, V, fw.Causal())
    flipped = np.ascontiguousarray(Q[:, ::-1, :, ::-1])[:, ::-1, :, ::-1]
    assert_near(
        fw.attention(flipped, np.asfortranarray(K), V.repeat(2, -1)[..., ::2], fw.Causal()), want
    )
    heads_first = [x.swapaxes(1, 2) for x in (Q, K, V)]
    for function in (fw.attention, fw.reference.attention):
        assert_near(function(*heads_first, fw.Causal(), layout="bhsd"), want.swapaxes(1, 2))


def test_inputs_are_not_copied():
    cache = np.ones((1, 100_000, 2, 64), np.float32)[:, ::2]
    tracemalloc.start()
    fw.attention(cache[:, :1], cache, cache)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < cache.nbytes / 100


def test_pages():
    table = rng.permutation(14).reshape(2, 7)
    pools = [np.empty((14, 10, 2, 24), np.float32) for _ in "kv"]
    for pool, x in zip(pools, (K, V), strict=True):
        pool[table] = x.reshape(2, 7, 10, 2, 24)
    mask = fw.Causal() & fw.Predicate(lambda sequence, head, p, j: j % 3 != 1)
    assert_near(fw.attention(Q, *pools, mask, pages=fw.Pages(table)), fw.attention(Q, K, V, mask))


def test_shared_sinks_and_plain_lists():
    zeros, v = np.zeros((2, 1, 2, 1, 1), np.float32)
    out = fw.attention(
        zeros, zeros, v + 6, sinks=fw.Sinks.shared([0.0, 0.0]), lengths=fw.Lengths.padded(kv=[1])
    )
    assert_values(out, [2, 2])


def test_dropout_follows_its_seed():
    def dropped(function=fw.attention, **options):
        return function(Q, K, V, dropout=0.3, **options)

    assert_near(dropped(seed=2**64 - 1), dropped(fw.reference.attention, seed=2**64 - 1))
    assert not np.allclose(dropped(seed=1), dropped(seed=2))
    assert not np.allclose(dropped(), dropped())
    np.random.seed(1)
    first = dropped()
    np.random.seed(1)
    assert np.array_equal(dropped(), first)


@pytest.mark.parametrize("dtype", [np.float32, np.float16, ml_dtypes.bfloat16])
def test_a_bias_that_only_hides_is_a_mask_and_any_other_is_not(dtype):
    visible = rng.random((2, 1, 70, 70)) < 0.5
    for hidden in (-np.inf, ml_dtypes.finfo(dtype).min):
        bias = np.where(visible, -0.0, hidden).astype(dtype)
        assert np.array_equal(fw.attention(Q, K, V, bias=bias), fw.attention(Q, K, V, visible))
    for last in (2, np.nan, -np.nan):
        bias[-1, 0, -1, -1] = last
        assert_near(fw.attention(Q, K, V, bias=bias), fw.reference.attention(Q, K, V, bias=bias))


def test_the_gil_is_released():
    x = np.ones((1, 4096, 2, 64), np.float32)
    seen = set()
    worker = threading.Thread(target=fw.attention, args=(x, x, x))
    worker.start()
    while worker.is_alive():  # With the GIL held, this would see the clock jump once.
        seen.add(os.times().user)
    assert len(seen) > 3


def test_tile_map():
    found = fw.tile_map(fw.Causal() & (np.arange(256) >= 64), 192, 256, query_offset=64)
    assert str(found) == ".+..\n.#+.\n.##+\n50% skipped"
    assert fw.tile_map(
        fw.Predicate(lambda s, h, p, j: j < h), 2, 2, tile=fw.BlockSizes(1, 1), heads=2, head=1
    ).tiles == ["#.", "#."]


def test_tune():
    seen = []
    found = fw.tune(
        Q,
        K,
        V,
        fw.Causal(),
        seconds=0.3,
        q_sizes=[16, 32],
        kv_sizes=[16],
        progress=lambda *x: seen.append(x),
    )
    assert [timing.blocks for timing in found.timings] == [(0, 0), (32, 16), (16, 16)]
    assert all(timing.forward > 0 and timing.backward > 0 for timing in found.timings)
    assert seen[-1][1] in found.timings
    assert_near(fw.attention(Q, K, V, blocks=found.forward), fw.attention(Q, K, V))
    with pytest.raises(ZeroDivisionError):
        fw.tune(Q, K, V, seconds=1000, progress=lambda *_: 1 / 0)


@pytest.mark.parametrize(
    ("error", "words", "change"),
    [
        (TypeError, "q is a list", {"q": [[1.0]]}),
        (TypeError, "q has the type float64", {"q": Q.astype(np.float64)}),
        (TypeError, "k has the type >f4", {"k": K.astype(">f4")}),
        (TypeError, "expected one type", {"v": V.astype(np.float16)}),
        (ValueError, "k has shape .* expected 4 axes", {"k": K[0]}),
        (ValueError, "v has shape", {"v": V[:, :9]}),
        (
            ValueError,
            "not aligned",
            {"q": np.zeros(Q.nbytes + 1, np.uint8)[1:].view(np.float32).reshape(Q.shape)},
        ),
        (TypeError, "a float one is a bias", {"mask": np.ones((70, 70))}),
        (ValueError, "DenseMask has shape", {"mask": np.ones((3, 70), bool)}),
        (
            ValueError,
            "require_segments",
            {"mask": fw.DenseMask(~np.eye(70, dtype=bool), "require_segments")},
        ),
        (ValueError, "70 ids along its last axis", {"mask": fw.Segments(np.zeros((70, 2), int))}),
        (TypeError, "a side of Window is 1.5", {"mask": fw.Window(1.5)}),
        (ValueError, "no 64-bit integer", {"mask": fw.Chunked(2**70)}),
        (
            ValueError,
            "bottom_right",
            {"q": Q[:, :1], "mask": fw.Predicate(lambda s, h, p, j: j <= p)},
        ),
        (ValueError, "layout is 'sbhd'", {"layout": "sbhd"}),
        (ValueError, "positions is 'left'", {"positions": "left"}),
        (ValueError, "scale is nan", {"scale": np.nan}),
        (TypeError, "scale is a str", {"scale": "2"}),
        (ValueError, "dropout rate is 1", {"dropout": 1}),
        (ValueError, "dropout rate is -0.5", {"dropout": -0.5}),
        (ValueError, "seed is", {"dropout": 0.5, "seed": 2**64}),
        (ValueError, "4 heads", {"alibi_slopes": np.ones((4, 2))}),
        (ValueError, "4 heads", {"sinks": np.ones(8)}),
        (TypeError, "lengths is a list", {"lengths": [70, 70]}),
        (ValueError, "range within 0 to 70", {"lengths": fw.Lengths.padded([1, 71])}),
        (TypeError, r"the class Causal; call it, as in flashway.Causal\(\)", {"mask": fw.Causal}),
        (TypeError, "the mask is 'causal'; expected", {"mask": "causal"}),
        (TypeError, "the mask is True", {"mask": True}),
        (TypeError, "a function; .*Predicate", {"mask": lambda s, h, p, j: j <= p}),
        (TypeError, "the bias is a Causal", {"bias": fw.Causal()}),
        (TypeError, "v is None", {"v": None}),
        (TypeError, "k is a MaskedArray", {"k": np.ma.masked_less(K, 0)}),
        (ValueError, 'needs positions="bottom_right" if', {"q": Q[:, :1], "mask": fw.Causal()}),
        (TypeError, "a side of Window is True", {"mask": fw.Window(True)}),
        (TypeError, "the length of Prefix is True", {"mask": fw.Prefix(True)}),
        (TypeError, "Prefix has the type bool", {"mask": fw.Prefix([True, False])}),
        (
            TypeError,
            "kv_end of Lengths has the type bool",
            {"lengths": fw.Lengths.padded(kv=[True] * 2)},
        ),
        (TypeError, "query offset of Positions is True", {"positions": fw.Positions.offset(True)}),
        (TypeError, "the page table has the type bool", {"pages": np.ones((2, 1), bool)}),
        (TypeError, "sinks has the type bool", {"sinks": np.ones(4, bool)}),
        (TypeError, "alibi_slopes has the type bool", {"alibi_slopes": np.ones(4, bool)}),
        (TypeError, "scale is a bool", {"scale": False}),
        (TypeError, "soft_cap is a bool", {"soft_cap": True}),
        (TypeError, "seed is True", {"dropout": 0.5, "seed": True}),
        (TypeError, "return_lse is 'no'", {"return_lse": "no"}),
        (ValueError, "too small for a float", {"soft_cap": 1e-60}),
        (ValueError, "unsigned", {"positions": fw.Positions.offset(np.array([2**64 - 1] * 2))}),
        (ValueError, "unsigned", {"mask": fw.BlockSparse(np.array([2**64 - 1]), (70, 70))}),
        (ValueError, "kv_end of Lengths is empty", {"lengths": fw.Lengths.padded(kv=[])}),
        (ValueError, "alibi_slopes is empty", {"alibi_slopes": np.ones((0, 4))}),
        (ValueError, "backward_blocks is -1", {"backward_blocks": fw.BlockSizes(-1)}),
    ],
)
def test_a_bad_argument_is_named(error, words, change, kernel_calls):
    with kernel_calls(0), pytest.raises(error, match=words):
        fw.attention(**{"q": Q, "k": K, "v": V, **change})


def test_bools_in_block_sparse_are_a_map_of_blocks():
    blocks = np.tril(np.ones((4, 4), bool))
    x = Q[:, :8]
    want = fw.attention(x, x, x, np.kron(blocks, np.ones((2, 2), bool)))
    assert_near(fw.attention(x, x, x, fw.BlockSparse(blocks, (2, 2))), want)


def test_unsigned_ids_are_never_negative():
    v = np.arange(4, dtype=np.float32).reshape(1, 4, 1, 1)
    ids = np.array([5, 5, 2**63 + 9, 2**63 + 9], np.uint64)
    assert_values(fw.attention(0 * v, v, v, fw.Segments(ids)), [0.5, 0.5, 2.5, 2.5])


def test_a_page_table_without_columns_has_no_keys():
    pool, table = np.ones((2, 16, 2, 24), np.float32), np.zeros((2, 0), np.int32)
    assert not fw.attention(Q, pool, pool, pages=table).any()
    with pytest.raises(ValueError, match="keys from 0 to 3; expected a range within 0 to 0"):
        fw.attention(Q, pool, pool, pages=table, lengths=fw.Lengths.padded(kv=[3, 3]))


def test_spare_rows_of_a_page_table_are_not_read():
    table = np.broadcast_to(np.array([1, 0]), (2**40, 2))
    want = fw.attention(Q, *(np.concatenate([x[1], x[0]])[None].repeat(2, 0) for x in (K, V)))
    assert_near(fw.attention(Q, K, V, pages=table), want)


@pytest.mark.parametrize("neighbour", ["a true bias", "a mask in no order", "nothing hidden"])
@pytest.mark.parametrize("queries", [1, 70])
def test_a_rows_bits_do_not_depend_on_its_neighbours_bias(neighbour, queries):
    q, k = realistic(rng, 2, queries, 4, 16), realistic(rng, 2, 1024, 4, 16)
    bias = np.zeros((2, 1, queries, 1024), np.float32)
    if neighbour == "a true bias":
        bias[1, 0, 0, 7] = 0.5
    elif neighbour == "a mask in no order":
        bias[1] = np.where(rng.random((queries, 1024)) < 0.5, 0, -np.inf)
    for padding in range(1, 1024, 11):
        bias[0, :, :, :padding] = -np.inf
        both = fw.attention(q, k, k, bias=bias)
        for row in (slice(0, 1), slice(1, 2)):
            assert np.array_equal(both[row], fw.attention(q[row], k[row], k[row], bias=bias[row]))


def test_a_stored_band_takes_memory_in_step_with_its_length():
    def size(tokens):
        mask = fw.stored(fw.Window.causal(64), (1, 1, tokens, tokens))
        return mask.runs.nbytes + mask.squares.nbytes

    assert size(400_000) < 10.1 * size(40_000) < 7e6


def test_the_sinks_get_the_gradient_of_a_padded_rows_lse():
    import torch

    q = torch.tensor(Q[:1, :4, :1, :8])
    found = []
    for padding in (
        {"lengths": fw.Lengths.padded([2], [2])},
        {"mask": fw.Segments([0, 0, -1, -1])},
    ):
        sinks = torch.zeros(1, requires_grad=True)
        fw.attention(q, q, q, sinks=sinks, return_lse=True, **padding)[1].sum().backward()
        found.append(sinks.grad)
    assert_near(*found)
    assert found[0] >= 2


def test_a_profile_tells_the_calls_and_their_share_of_the_time():
    x = np.ones((1, 1024, 2, 64), np.float32)
    with fw.profile() as profile:
        fw.attention(x, x, x)
        time.sleep(0.05)
    assert (profile.calls, profile.fallbacks) == (1, {})
    assert 0 < profile.attention_seconds <= profile.seconds - 0.05
    assert profile.attention_share == profile.attention_seconds / profile.seconds
    assert str(profile).startswith("flashway: 1 calls took")


def test_masks_do_not_combine_with_and():
    with pytest.raises(TypeError, match="&"):
        fw.attention(Q, K, V, fw.Causal() and fw.Window(3))
