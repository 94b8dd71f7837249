"""Random mixes of options against the formula, differentiated by PyTorch in float64."""

import numpy as np
import pytest
import torch

AFTER_CAP, BEFORE_CAP, BEFORE_SCALE = range(3)


def draw_problem(seed):
    random = np.random.default_rng(seed)
    batch, kv_heads, group = random.integers(1, 4, 3).tolist()
    queries, keys, dim, v_dim = random.integers(1, 24, 4).tolist()
    heads = kv_heads * group

    def normal(*shape):
        return random.standard_normal(shape).astype(np.float32)

    def pair_shape():
        return [size if random.random() < 0.6 else 1 for size in (batch, heads, queries, keys)]

    options = [
        {"scale": float(normal()) / 2},
        {"soft_cap": 1.5},
        {"bias": normal(*pair_shape()), "bias_order": int(random.integers(3))},
        {"slopes": np.abs(normal(heads))},
        {"sinks": normal(heads, 2)},
        {"dropout": 0.25},
        {"offset": keys - queries},
        {"causal": True},
        {"causal": True, "prefix": 3},
        {"window": random.integers(0, 12, 2).tolist()},
        {"chunk": 8},
        {
            "q_ids": random.integers(-1, 2, (batch, queries)),
            "kv_ids": random.integers(-1, 2, (batch, keys)),
        },
        {"dense": random.integers(0, 4, pair_shape())},
    ]
    problem = {
        "q": normal(batch, queries, heads, dim),
        "k": normal(batch, keys, kv_heads, dim),
        "v": normal(batch, keys, kv_heads, v_dim),
        "d_out": normal(batch, queries, heads, v_dim),
        "d_lse": normal(batch, heads, queries),
    }
    for option in options:
        if random.random() < 0.35:
            problem |= option
    return problem


def visible_pairs(problem, p, j):
    seen = (j <= p) | (not problem.get("causal")) | (j < problem.get("prefix", 0))
    if "window" in problem:
        seen = seen & (p - problem["window"][0] <= j) & (j <= p + problem["window"][1])
    if "chunk" in problem:
        seen = seen & (p // problem["chunk"] == j // problem["chunk"])
    if "q_ids" in problem:
        ids = problem["q_ids"][:, None, :, None]
        seen = seen & (ids == problem["kv_ids"][:, None, None, :]) & (ids >= 0)
    return torch.tensor(seen & (problem.get("dense", 1) != 0))


def formula(problem, keeps):
    names = [name for name in ("q", "k", "v", "bias", "sinks") if name in problem]
    leaves = {n: torch.tensor(problem[n], dtype=torch.float64, requires_grad=True) for n in names}
    q, bias = leaves["q"], leaves.get("bias", 0.0)
    k, v = (leaves[n].repeat_interleave(q.shape[2] // leaves[n].shape[2], 2) for n in "kv")
    p = np.arange(q.shape[1])[:, None] + problem.get("offset", 0)
    j = np.arange(k.shape[1])
    order, cap = problem.get("bias_order"), problem.get("soft_cap")

    x = torch.einsum("bqhd,bkhd->bhqk", q, k) + bias * (order == BEFORE_SCALE)
    x = x * problem.get("scale", q.shape[3] ** -0.5) + bias * (order == BEFORE_CAP)
    x = (cap * torch.tanh(x / cap) if cap else x) + bias * (order == AFTER_CAP)
    if "slopes" in problem:
        x = x - torch.tensor(problem["slopes"][:, None, None] * np.abs(p - j))
    x = x.masked_fill(~visible_pairs(problem, p, j), -torch.inf)
    if "sinks" in problem:
        x = torch.cat([x, leaves["sinks"][None, :, None].expand(*x.shape[:3], -1)], -1)

    empty = x.isinf().all(-1, keepdim=True)
    x = x.masked_fill(empty, 0)
    weights = x.softmax(-1)[..., : len(j)].masked_fill(empty, 0)
    weights = weights * torch.tensor(keeps) / (1 - problem.get("dropout", 0))
    out = torch.einsum("bhqk,bkhd->bqhd", weights, v)
    lse = x.logsumexp(-1)
    torch.autograd.backward([out, lse], [torch.tensor(problem[n]) for n in ("d_out", "d_lse")])
    gradients = {f"d_{name}": leaf.grad for name, leaf in leaves.items()}
    return {"out": out, "lse": lse.masked_fill(empty[..., 0], torch.nan), **gradients}


@pytest.mark.parametrize("seed", range(200))
def test_every_result_matches(flashway, seed):
    problem = draw_problem(seed)
    got = flashway(**problem)
    # The reference computes in double, so all that is left is the rounding of its results to float.
    tolerance = 1e-7 if flashway.engine == "reference" else 3e-5
    for name, want in formula(problem, got["keeps"]).items():
        np.testing.assert_allclose(got[name], want.detach(), tolerance, tolerance, err_msg=name)
