"""flashway.attention on NumPy arrays, and the tools."""

import os
import threading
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
            "RequireSegments",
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
        (ValueError, "backward_blocks is -1", {"backward_blocks": fw.BlockSizes(-1)}),
    ],
)
def test_a_bad_argument_is_named(error, words, change, kernel_calls):
    with kernel_calls(0), pytest.raises(error, match=words):
        fw.attention(**{"q": Q, "k": K, "v": V, **change})


def test_masks_do_not_combine_with_and():
    with pytest.raises(TypeError, match="&"):
        fw.attention(Q, K, V, fw.Causal() and fw.Window(3))
