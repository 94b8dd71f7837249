"""Random calls, each beside a plain statement of what it means, in float64 NumPy."""

import subprocess
import sys
from dataclasses import dataclass

import numpy as np

import flashway as fw


def as_float64(x):
    return np.asarray(x.detach().double() if hasattr(x, "detach") else x).astype(np.float64)


def assert_near(got, want, share=2e-5):
    """Within a share of the largest value, so that zeros never pass."""
    got, want = as_float64(got), as_float64(want)
    assert got.shape == want.shape
    finite = np.abs(want[np.isfinite(want)])
    np.testing.assert_allclose(got, want, rtol=0, atol=share * finite.max(initial=0))


def assert_values(got, want):
    np.testing.assert_allclose(as_float64(got).ravel(), want, atol=1e-5)


def run_python(*arguments, **keywords):
    command = [sys.executable, *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True, timeout=600, **keywords)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def realistic(rng, *shape):
    """With a mean for each channel, and one channel of outliers."""
    x = rng.normal(size=shape) + rng.normal(size=shape[-1])
    x[..., 0] *= 3
    return x.astype(np.float32)


@dataclass
class Problem:
    tensors: dict  # q, k and v, and perhaps bias and sinks.
    make_mask: object  # Takes a function that converts arrays for a framework.
    make_options: object
    out: np.ndarray
    lse: np.ndarray
    weights: np.ndarray
    before: int | None  # If the bias is relative.
    d_out: np.ndarray
    d_lse: np.ndarray

    def as_arguments(self, tensors):
        if self.before is None:
            return tensors
        return {**tensors, "bias": fw.Bias.relative(tensors["bias"], self.before)}

    def call(self, function, convert, tensors, **more):
        options, tensors = self.make_options(convert), self.as_arguments(tensors)
        return function(**tensors, mask=self.make_mask(convert), **options, **more)

    def gradients(self):
        given = {"d_out": self.d_out, "d_lse": self.d_lse}
        return self.call(fw.reference.gradients, np.asarray, self.tensors, **given)


def _draw_mask(rng, places, sequences, depth=2):
    """A function that makes the mask, and its visible pairs."""
    sequence, head, p, j = places
    batch, heads, queries, keys = np.broadcast_shapes(*(x.shape for x in places))
    kind = rng.integers(14 if depth else 10)
    size = int(rng.integers(1, 30))
    if kind == 0:
        return lambda _: fw.Full(), True
    if kind == 1:
        return lambda _: fw.Causal(), j <= p
    if kind == 2:
        return lambda _: fw.Window(size, 3), (p - size <= j) & (j <= p + 3)
    if kind == 3:
        return lambda _: fw.Chunked(size), p // size == j // size
    if kind == 4:
        lengths = rng.integers(0, 40, sequences)
        return lambda to: fw.Prefix(to(lengths)), j < lengths[sequence]
    if kind == 5:
        q, kv = (rng.integers(-1, 3, (batch, n), dtype=np.int16) for n in (queries, keys))
        same = (q[:, None, :, None] == kv[:, None, None, :]) & (q[:, None, :, None] >= 0)
        return lambda to: fw.Segments(to(q), to(kv)), same
    if kind == 6:
        shape = [rng.choice([1, n]) for n in (batch, heads, queries)] + [keys]
        dense = rng.random(shape[rng.integers(4) :]) < 0.8
        return lambda to: fw.DenseMask(to(dense)), dense
    if kind == 7:

        def rule(sequence, head, p, j):
            return (sequence + head + p + 2 * j) % 5 != 0

        return lambda _: fw.Predicate(rule), rule(*places)
    if kind == 8:
        block, list_heads = int(rng.choice([1, 16])), rng.choice([1, heads])
        lists = rng.integers(-1, -(-keys // size), (batch, list_heads, -(-queries // block), 4))
        listed = lists[:, :, np.arange(queries) // block, :, None] == np.arange(keys) // size
        return lambda to: fw.BlockSparse(to(lists), fw.BlockSizes(block, size)), listed.any(-2)
    if kind == 9:
        rows = np.abs(np.clip(p // 9, 1, 8) - j // 9) <= 1
        columns = np.abs(np.clip(p % 9, 2, 6) - j % 9) <= 2
        on_grid = (p >= 0) & (p < 90) & (j < 90)
        return lambda _: fw.Neighborhood((10, 9), (3, 5)), rows & columns & on_grid
    (a, first), (b, second) = (_draw_mask(rng, places, sequences, depth - 1) for _ in range(2))
    return [
        (lambda to: a(to) & b(to), np.logical_and(first, second)),
        (lambda to: a(to) | b(to), np.logical_or(first, second)),
        (lambda to: ~a(to), np.logical_not(first)),
        (
            lambda to: fw.PerHead([(a, b)[h % 2](to) for h in range(heads)]),
            np.where(head % 2 == 0, first, second),
        ),
    ][kind - 10]


def _draw_places(rng, queries, keys):
    """The options that place the tokens; each token's sequence, or -1; and its position."""
    packed = rng.random() < 0.3
    count = int(rng.integers(1, 4))
    if packed:
        starts = [np.sort(rng.integers(0, n + 1, count + 1)) for n in (queries, keys)]
        starts[0][[0, -1]] = 0, queries
        bounds = [(s[:-1], s[1:]) for s in starts]
    else:
        bounds = [
            (rng.integers(0, n // 3 + 1, count), n - rng.integers(0, n // 3 + 1, count))
            for n in (queries, keys)
        ]
    q_first, kv_first, at_end = rng.integers(0, 9, count), int(rng.integers(5)), rng.random() < 0.5
    if at_end:
        q_first = kv_first + (bounds[1][1] - bounds[1][0]) - (bounds[0][1] - bounds[0][0])
    sides = []
    for (begin, end), first, tokens in zip(
        bounds, (q_first, [kv_first] * count), (queries, keys), strict=True
    ):
        sequence, position = np.full((2, 1 if packed else count, tokens), -1)
        for s in range(count):
            used = 0 if packed else s, slice(begin[s], end[s])
            sequence[used], position[used] = s, first[s] + np.arange(end[s] - begin[s])
        sides.append((sequence, position))

    def options(to):
        lengths = (
            fw.Lengths.packed(*map(to, starts))
            if packed
            else fw.Lengths.ranges(*map(to, bounds[0] + bounds[1]))
        )
        positions = (
            fw.Positions.bottom_right(kv_first)
            if at_end
            else fw.Positions.offset(to(q_first), kv_first)
        )
        return {"lengths": lengths, "positions": positions}

    return options, count, *sides


def draw_problem(seed):
    rng = np.random.default_rng(seed)
    queries, keys, kv_heads, group, dim, v_dim = map(
        int, rng.integers([1, 9, 1, 1, 1, 1], [90, 90, 3, 4, 40, 40])
    )
    place, count, (q_sequence, p), (kv_sequence, j) = _draw_places(rng, queries, keys)
    batch, heads = len(p), kv_heads * group
    sequence, p, j = q_sequence[:, None, :, None], p[:, None, :, None], j[:, None, None, :]
    head = np.arange(heads)[:, None, None]
    make_mask, visible = _draw_mask(rng, (sequence, head, p, j), count)
    visible = np.asarray(visible & (sequence >= 0) & (sequence == kv_sequence[:, None, None, :]))

    q = realistic(rng, batch, queries, heads, dim)
    k, v = realistic(rng, batch, keys, kv_heads, dim), realistic(rng, batch, keys, kv_heads, v_dim)
    tensors = {"q": q, "k": k, "v": v}
    constants = {
        "scale": float(rng.uniform(0.02, 0.2)),
        "blocks": fw.BlockSizes(*rng.choice([0, 16], 2).tolist()),
    }
    bias, order = 0, str(rng.choice(["after_cap", "before_cap", "before_scale"]))
    before = int(rng.integers(20)) if rng.random() < 0.25 else None
    if before is not None:
        table = tensors["bias"] = realistic(rng, heads, 1, 25)
        bias = table[head, 0, np.clip(j - p + before, 0, 24)]
    elif rng.random() < 0.5:
        bias = tensors["bias"] = realistic(
            rng, *(rng.choice([1, n]) for n in (batch, heads)), queries, keys
        )
    z = np.einsum("bqhd,bkhd->bhqk", q, k.repeat(group, 2), dtype=np.float64)
    z = (z + bias * (order == "before_scale")) * constants["scale"] + bias * (order == "before_cap")
    if rng.random() < 0.5:
        constants["soft_cap"] = 4.0
        z = 4 * np.tanh(z / 4)
    z = z + bias * (order == "after_cap")
    lists = {}
    if rng.random() < 0.5:
        slopes = rng.uniform(0, 0.1, (count, heads)).astype(np.float32)
        lists["alibi_slopes"] = slopes
        z = z - slopes[sequence, head] * np.abs(p - j)
    weights = np.exp(z) * visible
    total = weights.sum(-1)
    if rng.random() < 0.5:
        tensors["sinks"] = realistic(rng, heads, 2)
        total = total + np.exp(tensors["sinks"], dtype=np.float64).sum(-1)[:, None]
    with np.errstate(divide="ignore"):
        lse = np.log(total)
    weights = weights / np.where(total > 0, total, 1)[..., None]
    out = np.einsum("bhqk,bkhd->bqhd", weights, v.repeat(group, 2))

    def make_options(to):
        return {
            **place(to),
            **constants,
            "bias_order": order,
            **{n: to(x) for n, x in lists.items()},
        }

    d_lse = 1e-4 * realistic(rng, *lse.shape) * (total > 0)
    d_out = 1e-4 * realistic(rng, *out.shape)
    return Problem(tensors, make_mask, make_options, out, lse, weights, before, d_out, d_lse)


def assert_gradients(got, want):
    """A gradient whose terms cancel is held to the size of the others."""
    assert got.keys() == want.keys()
    size = max(np.abs(x).max() for x in want.values())
    for name in want:
        atol = max(1e-4 * np.abs(want[name]).max(), 1e-5 * size)
        np.testing.assert_allclose(
            as_float64(got[name]), want[name], rtol=0, atol=atol, err_msg=name
        )
