import copy
import multiprocessing
import threading
import time

import numpy as np
import pytest
import torch

import flashway as fw
from problems import assert_near, assert_values, realistic

rng = np.random.default_rng(0)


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
    with pytest.raises(TypeError, match="fork"):
        copy.deepcopy(cache)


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
    for name in ("window", "v_dim"):
        with pytest.raises(ValueError, match=f"{name} is 0"):
            fw.PagedCache(kv_heads=1, dim=4, max_tokens=64, **{name: 0})
    cache, token = (
        fw.PagedCache(kv_heads=1, dim=4, max_tokens=64),
        np.ones((1, 1, 1, 4), np.float32),
    )
    with pytest.raises(ValueError, match="counts is empty"):
        cache.append([cache.add_sequence()], token, token, counts=[])
    with pytest.raises(TypeError, match="sequence is False"):
        cache.length(False)
