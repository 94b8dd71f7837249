import copy
import io
import multiprocessing
import pickle
import threading
import time
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx

import flashway as fw
from problems import assert_near, assert_values, realistic

rng = np.random.default_rng(0)
SAVED = Path(__file__).parents[1] / "released" / "saved_caches"


@pytest.mark.parametrize("convert", [np.asarray, torch.tensor])
@pytest.mark.parametrize(
    ("keys", "values", "share"), [("f32", "f16", 2e-5), ("int8", "int4", 2e-2)]
)
def test_a_ragged_step_matches_the_reference(convert, keys, values, share, kernel_calls):
    cache = fw.PagedCache(kv_heads=2, dim=24, v_dim=40, max_tokens=1024, keys=keys, values=values)
    first = cache.add_sequence()
    k, v, q = (
        realistic(rng, 1, 171, 2, 24),
        realistic(rng, 1, 171, 2, 40),
        realistic(rng, 1, 71, 4, 24) / 3,
    )
    cache.append(first, convert(k[:, :100]), convert(v[:, :100]))
    ids, counts = [cache.fork(first), first], [70, 1]
    cache.append(ids, convert(k[:, 100:]), convert(v[:, 100:]), counts=counts)
    assert_near(cache.read(ids[0])[0], k[0, :170], 0.02)

    def mask_for(number):
        return fw.Causal() & fw.Predicate(
            lambda sequence, head, p, j: (sequence + number + head + p + j) % 3 > 0
        )

    options = {"soft_cap": 9.0, "sinks": [1.0, 2, 3, 4], "return_lse": True}
    with kernel_calls(1):
        out, lse = cache.attend(ids, convert(q), mask_for(0), counts=counts, **options)
    assert type(out) is type(convert(q))
    for number, part in enumerate((slice(70), slice(70, 71))):
        stored = (x[None] for x in cache.read(ids[number]))
        want = fw.reference.attention(
            q[:, part], *stored, mask_for(number), positions="bottom_right", **options
        )
        assert_near(out[:, part], want[0], share)
        assert_near(lse[..., part], want[1], share)


def test_keeping_rolling_back_and_running_out():
    cache = fw.PagedCache(kv_heads=1, dim=1, max_tokens=128, window=3, roll_back_depth=0)
    sequence = cache.add_sequence()
    tokens = np.arange(128, dtype=np.float16).reshape(1, -1, 1, 1)
    cache.append(sequence, tokens, tokens)
    with pytest.raises(fw.CacheFull):
        cache.append(sequence, tokens, tokens)
    cache.append(sequence, tokens[:, :1], tokens[:, :1])
    assert (cache.first_held(sequence), cache.length(sequence), cache.free_tokens()) == (64, 129, 0)
    cache.keep(sequence, 70, [3, 10, 20])
    cache.roll_back(sequence, 1)
    assert_values(cache.attend(sequence, 0 * tokens[:, :1], float_out=True), [(69 + 73 + 80) / 3])
    cache.release(sequence)
    assert cache.bytes_used() == 0
    with pytest.raises(ValueError, match="was released"):
        cache.length(sequence)


def test_refusals():
    with pytest.raises(ValueError, match="keys is 'fp8'"):
        fw.PagedCache(kv_heads=1, dim=1, max_tokens=64, keys="fp8")
    cache = fw.PagedCache(kv_heads=1, dim=1, max_tokens=64)
    sequence, x = cache.add_sequence(), torch.ones(1, 1, 1, 1)
    cache.append(sequence, x, x)
    for words, options in (
        ("positions", {"positions": "top_left"}),
        ("has its own", {"lengths": fw.Lengths.padded([1])}),
        ("block sizes", {"blocks": fw.BlockSizes(8, 8)}),
    ):
        with pytest.raises(ValueError, match=words):
            cache.attend(sequence, x, **options)
    with pytest.raises(NotImplementedError, match="no gradients"):
        cache.attend(sequence, x.requires_grad_())


@pytest.mark.parametrize("pre_dispatch", [False, True])
def test_tracing_is_refused(pre_dispatch):
    cache, x = fw.PagedCache(kv_heads=1, dim=8), torch.ones(1, 3, 1, 8)
    cache.append(cache.add_sequence(), x, x)
    with pytest.raises(NotImplementedError, match="cannot be traced"):
        make_fx(lambda q: cache.attend(0, q), pre_dispatch=pre_dispatch)(x)


def filled_cache():
    """Its pool is full, so it fits only while its sequences share their pages."""
    cache = fw.PagedCache(kv_heads=2, dim=8, max_tokens=256, keys="int8", values="f16", window=200)
    tokens = np.sin(np.arange(130 * 16, dtype=np.float32)).reshape(1, 130, 2, 8) + 3
    cache.release(cache.add_sequence())
    cache.append(cache.add_sequence(), tokens, tokens)
    cache.append(cache.fork(1), tokens[:, :9], tokens[:, :9])
    cache.roll_back(cache.fork(1), 30)
    return cache, tokens


def through_torch(cache):
    file = io.BytesIO()
    torch.save(cache, file)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


@pytest.mark.parametrize(
    "duplicate", [copy.copy, copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x)), through_torch]
)
def test_a_duplicate_has_the_same_ids_and_goes_its_own_way(duplicate):
    cache, tokens = filled_cache()
    saved = [cache.save(x) for x in (1, 2, 3)]
    twin = duplicate(cache)
    assert [twin.save(x) for x in (1, 2, 3)] == saved
    assert twin.free_tokens() == cache.free_tokens() == 0
    twin.roll_back(2, 5)
    twin.append(2, tokens[:, :7], -tokens[:, :7])
    twin.release(1)
    assert [cache.save(x) for x in (1, 2, 3)] == saved
    del cache
    assert_near(twin.read(2)[1][-7:], -tokens[0, :7], 1e-3)
    assert twin.add_sequence() == 4


@pytest.mark.parametrize("dtype", [np.float32, np.float16])
def test_without_stated_types_nothing_is_rounded(dtype):
    tokens = np.random.default_rng(0).normal(1, 1, (1, 70, 1, 64)).astype(dtype)
    cache = pickle.loads(pickle.dumps(fw.PagedCache(kv_heads=1, dim=64)))
    cache.append(cache.add_sequence(), tokens, -tokens)
    for same in (cache, pickle.loads(pickle.dumps(cache))):
        assert np.array_equal(same.read(0), [tokens[0], -tokens[0]])
        assert same.bytes_used() < 2.1 * 2 * tokens.nbytes
        if dtype is np.float16:
            with pytest.raises(ValueError, match="would round these of f32"):
                same.append(0, *[tokens.astype(np.float32)] * 2)


def test_loaded_bytes_state_the_types():
    tokens = np.random.default_rng(0).normal(1, 1, (1, 70, 1, 64)).astype(np.float32)
    stated = fw.PagedCache(kv_heads=1, dim=64, keys="int8", values="bf16")
    stated.append(stated.add_sequence(), tokens, tokens)
    cache = fw.PagedCache(kv_heads=1, dim=64)
    cache.load(stated.save(0))
    cache = pickle.loads(pickle.dumps(cache))
    for either in (cache, stated):
        either.append(0, tokens, tokens)
    assert cache.save(0) == stated.save(0)


@pytest.mark.parametrize("version", [1, 2])
def test_a_pickle_of_each_version_still_loads(version):
    stored = pickle.loads((SAVED / f"version_{version}.pickle").read_bytes())
    cache, _ = filled_cache()
    for sequence in (1, 2, 3):
        for got, want in zip(stored.read(sequence), cache.read(sequence), strict=True):
            assert_near(got, want, 0.01)


def test_saving_and_loading(tmp_path):
    cache, tokens = filled_cache()
    saved = cache.save(2)
    (tmp_path / "saved").write_bytes(saved)
    other = fw.PagedCache(kv_heads=2, dim=8, keys="int8", values="f16", window=200)
    want = cache.attend(2, tokens[:, :3], fw.Causal())
    for buffer in (saved, bytearray(saved), np.memmap(tmp_path / "saved", mode="r")):
        assert (other.attend(other.load(buffer), tokens[:, :3], fw.Causal()) == want).all()
    with pytest.raises(fw.CacheFull):
        cache.load(saved)
    with pytest.raises(ValueError, match="cut short"):
        other.load(saved[:-1])
    with pytest.raises(ValueError, match="its type of keys is int8"):
        fw.PagedCache(kv_heads=2, dim=8, keys="f16", window=200).load(saved)
    with pytest.raises(TypeError, match="bytes-like"):
        other.load("saved")


def test_a_compiled_step_gives_the_eager_result(kernel_calls):
    def step(cache, sequence, x):
        cache.append(sequence, x.sin(), x.cos())
        return cache.attend(sequence, 2 * x, fw.Causal()) * cache.length(sequence)

    compiled = torch.compile(step, backend="aot_eager")
    eager_cache, cache = (fw.PagedCache(kv_heads=2, dim=8) for _ in range(2))
    sequence = eager_cache.add_sequence() + cache.add_sequence()
    for tokens in (70, 1, 1):
        x = torch.randn(1, tokens, 2, 8)
        with kernel_calls(2):
            assert torch.equal(compiled(cache, sequence, x), step(eager_cache, sequence, x))


def test_a_call_sees_one_length_while_another_thread_appends():
    cache = fw.PagedCache(kv_heads=1, dim=4, max_tokens=4096, keys="f32", values="f32")
    sequence, token = cache.add_sequence(), np.ones((1, 1, 1, 4), np.float32)
    cache.append(sequence, token, token)
    appending = threading.Thread(target=cache.append, args=(sequence, token, 3 * token))

    def visible(_sequence, _head, p, j):
        appending.start()
        appending.join(0.2)  # It has to wait for this call.
        return j <= p

    assert_near(cache.attend(sequence, token, fw.Predicate(visible)), token)
    appending.join()
    assert cache.length(sequence) == 2


def test_reads_are_whole_while_another_thread_rolls_back():
    cache = fw.PagedCache(kv_heads=1, dim=4, max_tokens=4096, keys="f32", values="f32")
    sequence, tokens = cache.add_sequence(), np.ones((1, 9, 1, 4), np.float32)
    done = threading.Event()

    def change():
        while not done.is_set():
            cache.append(sequence, tokens, tokens)
            cache.roll_back(sequence, 9)

    changing = threading.Thread(target=change)
    changing.start()
    try:
        for _ in range(2000):
            k, v = cache.read(sequence)
            assert k.sum() == v.sum() == k.size in (0, 36)
    finally:
        done.set()
        changing.join()


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_fork_while_another_thread_attends():
    cache = fw.PagedCache(kv_heads=1, dim=4, max_tokens=64)
    sequence, token = cache.add_sequence(), np.ones((1, 1, 1, 4), np.float32)
    cache.append(sequence, token, token)
    inside = threading.Event()

    def slow(_sequence, _head, p, j):
        inside.set()
        time.sleep(0.2)
        return j <= p

    threading.Thread(target=cache.attend, args=(sequence, token, fw.Predicate(slow))).start()
    inside.wait()
    fork = multiprocessing.get_context("fork")
    child = fork.Process(target=cache.attend, args=(sequence, token), daemon=True)
    child.start()
    child.join(60)
    assert child.exitcode == 0 and cache.length(sequence) == 1


def test_zero_and_empty_do_not_stand_for_none():
    for name in ("window", "v_dim", "max_tokens"):
        with pytest.raises(ValueError, match=f"{name} is 0"):
            fw.PagedCache(kv_heads=1, dim=4, **{name: 0})
    cache, token = (
        fw.PagedCache(kv_heads=1, dim=4, max_tokens=64),
        np.ones((1, 1, 1, 4), np.float32),
    )
    with pytest.raises(ValueError, match="counts is empty"):
        cache.append([cache.add_sequence()], token, token, counts=[])
    with pytest.raises(TypeError, match="sequence is False"):
        cache.length(False)
