"""The indexer in NumPy, PyTorch and JAX, against its formula in NumPy."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from jax.sharding import AxisType, NamedSharding, PartitionSpec
from torch.fx.experimental.proxy_tensor import make_fx

import flashway as fw

QUERIES, KEYS, COUNT = 9, 150, 20
CAUSAL = np.arange(KEYS) <= np.arange(KEYS - QUERIES, KEYS)[:, None]
FRAMEWORKS = {"numpy": np.asarray, "torch": torch.from_numpy, "jax": jnp.asarray}


def inputs(seed=0, batch=2):
    """Small integers, whose scores are exact in every type and often tie."""
    random = np.random.default_rng(seed)
    shapes = [(batch, QUERIES, 3, 5), (batch, KEYS, 1, 5), (batch, QUERIES, 3)]
    return [random.integers(-3, 5, shape).astype(np.float32) for shape in shapes]


def formula(q, k, weights, visible=CAUSAL, count=COUNT):
    products = np.einsum("bqhd,bkd->bqhk", q.astype(float), k[:, :, 0])
    scores = np.einsum("bqh,bqhk->bqk", weights, np.maximum(products, 0))[:, None]
    scores = np.where(visible, scores, -np.inf)
    best = np.argsort(-scores, kind="stable")[..., :count]
    best = np.sort(np.where(np.take_along_axis(scores, best, -1) == -np.inf, KEYS, best))
    return np.where(best == KEYS, -1, best), scores


def both(q, k, weights, mask=None, module=fw, **options):
    mask = fw.Causal() if mask is None else mask
    options = {"positions": "bottom_right", **options}
    return (
        module.top_keys(q, k, weights, COUNT, mask, **options),
        module.key_scores(q, k, weights, mask, **options),
    )


def assert_same(got, expected):
    for found, wanted in zip(got, expected, strict=True):
        np.testing.assert_array_equal(np.asarray(found), wanted)


@pytest.mark.parametrize("framework", FRAMEWORKS)
def test_masks_and_lengths_follow_the_formula(framework, kernel_calls):
    convert, arrays = FRAMEWORKS[framework], inputs()
    given = [convert(x) for x in arrays]
    with kernel_calls(2):
        lists, scores = both(*given)
        assert_same((lists, scores), formula(*arrays))
    assert type(lists) is type(given[0])
    assert (np.asarray(lists).dtype, np.asarray(scores).dtype) == (np.int32, np.float32)
    assert_same(both(*given, module=fw.reference), formula(*arrays))

    dense = np.random.default_rng(1).random((2, 1, QUERIES, KEYS)) < 0.13
    assert_same(both(*given, convert(dense)), formula(*arrays, dense))
    thirds = fw.Predicate(lambda sequence, head, p, j: (head + j) % 3 == 0)
    assert_same(both(*given, thirds), formula(*arrays, np.arange(KEYS) % 3 == 0))
    used = np.ones_like(dense)
    used[0, :, 6:], used[1, ..., :140] = False, False
    lengths = fw.Lengths.ranges(q_end=[6, QUERIES], kv_begin=[0, 140])
    assert_same(both(*given, fw.Full(), lengths=lengths), formula(*arrays, used))


def test_types_may_differ_and_strides_be_any():
    q, k, weights = map(torch.from_numpy, inputs())
    q = q.bfloat16().permute(3, 2, 1, 0).contiguous().permute(3, 2, 1, 0)
    assert_same(both(q, k.half(), weights), formula(*inputs()))


def test_attention_takes_the_lists_of_packed_sequences():
    q, k, weights = inputs(batch=1)
    lengths = fw.Lengths.packed([0, 4, QUERIES], [0, 10, KEYS])
    lists = fw.top_keys(q, k, weights, COUNT, lengths=lengths)
    same_sequence = (np.arange(QUERIES) < 4)[:, None] == (np.arange(KEYS) < 10)
    expected = formula(q, k, weights, same_sequence)[0]
    chosen = (expected[..., None] == np.arange(KEYS)).any(-2)
    out = fw.attention(q / 4, k, k, fw.BlockSparse(lists, (1, 1)), lengths=lengths)
    np.testing.assert_allclose(out, fw.reference.attention(q / 4, k, k, chosen), atol=1e-4)


@pytest.mark.parametrize("framework", FRAMEWORKS)
def test_bad_arguments_are_named(framework):
    q, k, weights = map(FRAMEWORKS[framework], inputs())
    for error, words, arguments in [
        (ValueError, "weights has shape", (q, k, weights[:, 1:], 3)),
        (ValueError, "k has shape", (q, k[..., 1:], weights, 3)),
        (ValueError, "count is -1", (q, k, weights, -1)),
        (TypeError, "count is 2.0", (q, k, weights, 2.0)),
        (TypeError, "k has the type", (q, k > 0, weights, 3)),
        (ValueError, "positions", (q, k, weights, 3, fw.Causal())),
        (ValueError, "DenseMask has shape", (q, k, weights, 3, np.ones((3, 1, KEYS), bool))),
    ]:
        for module in (fw, fw.reference):
            with pytest.raises(error, match=words):
                module.top_keys(*arguments)
    assert fw.top_keys(q, k, weights, 0).shape == (2, 1, QUERIES, 0)
    assert (np.asarray(fw.top_keys(q, k[:, :0], weights, 2)) == -1).all()


class Both(torch.nn.Module):
    def forward(self, q, k, weights):
        return both(q, k, weights)


TRACERS = {
    "compile": lambda x: torch.compile(Both(), backend="aot_eager", fullgraph=True, dynamic=True),
    "export": lambda x: torch.export.export(Both(), x).module(),
    "make_fx": lambda x: make_fx(Both())(*x),
    "symbolic": lambda x: make_fx(Both(), tracing_mode="symbolic")(*x),
}


@pytest.mark.parametrize("tracer", TRACERS)
def test_a_traced_program_takes_other_values(tracer, kernel_calls):
    program = TRACERS[tracer](tuple(map(torch.from_numpy, inputs(1))))
    with kernel_calls(2):
        assert_same(program(*map(torch.from_numpy, inputs(2))), formula(*inputs(2)))


def test_vmap_and_jit(kernel_calls):
    (q, k, weights), other = inputs(), inputs(1)[0]
    expected = [
        np.stack(x) for x in zip(formula(q, k, weights), formula(other, k, weights), strict=True)
    ]
    arrays = np.stack([q, other]), k, weights
    with kernel_calls(8):
        assert_same(torch.vmap(both, (0, None, None))(*map(torch.from_numpy, arrays)), expected)
        assert_same(jax.jit(jax.vmap(both, (0, None, None)))(*arrays), expected)


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
def test_a_mesh_splits_the_batch_but_not_the_heads(kind):
    mesh = jax.make_mesh((2, 2), ("rows", "heads"), (kind, kind))
    q, k, weights = inputs()
    arrays = q[:, :, :2], k, weights[:, :, :2]
    specs = [("rows", None, "heads"), ("rows",), ("rows", None, "heads")]
    placed = [
        jax.device_put(x, NamedSharding(mesh, PartitionSpec(*spec)))
        for x, spec in zip(arrays, specs, strict=True)
    ]
    assert_same(jax.jit(both)(*placed), formula(*arrays))


def test_no_gradient_passes_through_the_choice_and_scores_refuse_one():
    q, k, weights = inputs()
    lists = formula(q, k, weights, True)[0]

    def loss(q, k, weights):
        return (fw.top_keys(q, k, weights, COUNT)[:, 0, :, :3] * weights).sum()

    def total(q, k, weights):
        return fw.key_scores(q, k, weights).sum()

    expected, tensors = lists[:, 0, :, :3], tuple(map(torch.from_numpy, (q, k, weights)))
    np.testing.assert_array_equal(jax.grad(loss, 2)(*map(jnp.asarray, (q, k, weights))), expected)
    np.testing.assert_array_equal(torch.func.grad(loss, 2)(*tensors), expected)
    assert torch.func.jvp(loss, tensors, tensors)[1] == (expected * weights).sum()
    with pytest.raises(NotImplementedError, match="key_scores has no gradient"):
        jax.grad(total)(*map(jnp.asarray, (q, k, weights)))
    tensors[2].requires_grad_()
    torch.compile(loss, backend="aot_eager", fullgraph=True)(*tensors).backward()
    np.testing.assert_array_equal(tensors[2].grad, expected)
    with pytest.raises(NotImplementedError, match="key_scores has no gradient"):
        total(*tensors).backward()
