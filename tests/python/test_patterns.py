"""The weights, stored masks and a relative bias, in each framework."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from jax.sharding import AxisType, NamedSharding, PartitionSpec

import flashway as fw
from problems import assert_near, draw_problem, realistic

AXES = ("batch", "heads", "queries", "keys")
FRAMEWORKS = {"numpy": np.asarray, "torch": torch.as_tensor, "jax": jnp.asarray}
Q = realistic(np.random.default_rng(0), 2, 70, 4, 8)


def weights_of(q, k, v, mask, sum_over=(), **options):
    lse = fw.attention(q, k, v, mask, return_lse=True, **options)[1]
    return fw.weights(q, k, lse, mask, sum_over=sum_over, **options)


@pytest.mark.parametrize("framework", FRAMEWORKS)
@pytest.mark.parametrize("seed", range(16))
def test_weights_summed_over_any_axes(framework, seed, kernel_calls):
    problem, convert = draw_problem(seed), FRAMEWORKS[framework]
    summed = tuple(axis for axis in range(4) if seed >> axis & 1)
    want, names = problem.weights.sum(summed, keepdims=True), [AXES[axis] for axis in summed]
    tensors = {name: convert(x) for name, x in problem.tensors.items()}
    with kernel_calls():
        assert_near(np.asarray(problem.call(weights_of, convert, tensors, sum_over=names)), want)
    tensors = {name: x for name, x in problem.tensors.items() if name != "v"}
    assert_near(problem.call(fw.reference.weights, np.asarray, tensors, sum_over=names), want, 1e-6)


def test_patterns_compile_and_the_weights_refuse_a_gradient():
    lists, table = np.array([[0, 2], [1, -1], [2, 0]]), Q[0, :4, :1]

    def mass(q, lists, table):
        mask = fw.BlockSparse(lists, fw.BlockSizes(32, 32)) | fw.Neighborhood((7, 10), 3)
        return weights_of(q, q, q, mask, "queries", bias=fw.Bias.relative(table, 4))

    want = mass(Q, lists, table)
    tensors = [torch.as_tensor(x) for x in (Q, lists, table)]
    assert_near(torch.compile(mass, fullgraph=True, backend="aot_eager")(*tensors), want)
    assert_near(jax.jit(mass)(Q, lists, table), want)
    with pytest.raises(NotImplementedError, match="no gradient"):
        mass(tensors[0].requires_grad_(), *tensors[1:]).sum().backward()
    with pytest.raises(NotImplementedError, match="no gradient"):
        jax.grad(lambda q: mass(q, lists, table).sum())(Q)
    _, beside = jax.grad(lambda q: (q.sum(), mass(q, lists, table)), has_aux=True)(Q)
    assert_near(beside, want)


@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit])
@pytest.mark.parametrize("sum_over", ["queries", ("batch", "heads")])
def test_sharded_weights_with_lists_for_each_kv_head(axis_type, sum_over):
    lists = np.array([[[0], [1]], [[1], [1]]])

    def mass(q, k):
        return weights_of(q, k, k, fw.BlockSparse(lists, fw.BlockSizes(64, 64)), sum_over)

    mesh = jax.make_mesh((2, 2), ("rows", "heads"), (axis_type,) * 2)
    sharding = NamedSharding(mesh, PartitionSpec("rows", None, "heads"))
    with jax.set_mesh(mesh):
        got = jax.jit(mass)(*jax.device_put((Q, Q[:, :, :2]), sharding))
    assert_near(got, mass(Q, Q[:, :, :2]))


@pytest.mark.parametrize("framework", FRAMEWORKS)
def test_a_stored_mask_is_asked_once(framework):
    asked = []

    def rule(sequence, head, p, j):
        asked.append(p.shape)
        return (j <= p) & ((j < 64) | ((p + j + sequence) % 3 != 0))

    options = {"positions": fw.Positions.offset(5)}
    want = fw.reference.attention(Q, Q, Q, fw.Predicate(rule), **options)
    mask, q = fw.stored(fw.Predicate(rule), (2, 1, 70, 70), **options), FRAMEWORKS[framework](Q)
    attend = jax.jit(fw.attention) if framework == "jax" else fw.attention
    assert_near(attend(q, q, q, mask), want)
    assert len(asked) == 2
    with pytest.raises(ValueError, match="has shape"):
        fw.attention(q[:, :9], q, q, mask)


def test_weights_of_a_paged_cache():
    cache = fw.PagedCache(kv_heads=4, dim=8, max_tokens=256, keys="f32", values="f32")
    ids = [cache.add_sequence(), cache.add_sequence()]
    cache.append(ids, Q, Q)
    lse = cache.attend(ids, Q[:, -3:], fw.Causal(), return_lse=True)[1]
    got = cache.weights(ids, Q[:, -3:], lse, fw.Causal(), sum_over=("heads", "queries"))
    want = fw.reference.weights(Q[:, -3:], Q, fw.Causal(), positions="bottom_right")
    assert_near(got, want.sum((1, 2), keepdims=True))


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda: weights_of(Q, Q, Q, None, "rows"), "sum_over is 'rows'"),
        (lambda: fw.weights(Q, Q, np.zeros((2, 70, 4), np.float32)), "lse has shape"),
        (lambda: fw.attention(Q, Q, Q, fw.Neighborhood((7, 10), (3,))), "window of Neighborhood"),
        (lambda: fw.attention(Q, Q, Q, fw.Neighborhood(70, 3, 0)), "dilation of Neighborhood"),
        (lambda: fw.attention(Q, Q, Q, fw.BlockSparse([2], (64, 64))), "key block 2"),
        (lambda: fw.attention(Q, Q, Q, bias=fw.Bias.relative(Q[0, :4, 0], 3)), "table"),
    ],
)
def test_refusals(call, words):
    with pytest.raises(ValueError, match=words):
        call()
