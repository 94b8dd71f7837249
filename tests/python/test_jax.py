"""flashway.attention under JAX's transformations."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import flashway as fw
from problems import (
    assert_gradients,
    assert_near,
    assert_values,
    draw_problem,
    realistic,
    run_python,
)

ZEROS = jnp.zeros((1, 3, 1, 1))
VALUES = jnp.arange(1.0, 4).reshape(ZEROS.shape)


@pytest.mark.parametrize("seed", range(60))
def test_every_mix_of_options_with_every_array_traced(seed, kernel_calls):
    problem = draw_problem(seed)
    options = problem.make_options(jnp.asarray)
    traced = {name: options.pop(name, None) for name in ("lengths", "positions", "alibi_slopes")}

    @jax.jit
    def run(tensors, mask, traced):
        results, pull = jax.vjp(
            lambda x: fw.attention(
                **problem.as_arguments(x), mask=mask, **traced, **options, return_lse=True
            ),
            tensors,
        )
        return results, pull((problem.d_out, problem.d_lse))[0]

    with kernel_calls(2):
        (out, lse), gradients = jax.block_until_ready(
            run(problem.tensors, problem.make_mask(jnp.asarray), traced)
        )
    assert_near(out, problem.out)
    assert_near(lse, problem.lse)
    assert_gradients(gradients, problem.gradients())


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])
def test_sixteen_bit_gradients(dtype):
    tensors = dict(
        zip(
            "qkv",
            (jax.random.normal(jax.random.key(0), (3, 1, 70, 2, 16)) + 0.5).astype(dtype),
            strict=True,
        )
    )
    tensors["bias"] = tensors["q"][0, :, 0, 0]
    for float_out in (False, True):
        got = jax.grad(lambda x, wide=float_out: fw.attention(**x, float_out=wide).sum())(tensors)
        for name, want in fw.reference.gradients(
            np.ones((1, 70, 2, 16), np.float32), **tensors
        ).items():
            assert got[name].dtype == dtype
            assert_near(got[name], want, 3e-2)


@pytest.mark.parametrize("wrap", [lambda step: step, jax.checkpoint])
def test_a_mask_traced_in_a_loop(wrap):
    def outputs(v):
        def step(_, mask):
            return None, fw.attention(ZEROS[:, :1], ZEROS, v, mask)

        return jax.lax.scan(wrap(step), None, jnp.tri(3, dtype=bool))[1]

    assert_values(jax.jit(outputs)(VALUES), [1, 1.5, 2])
    assert_values(jax.jit(jax.grad(lambda v: outputs(v).sum()))(VALUES), [11 / 6, 5 / 6, 1 / 3])


def test_checkpointing_drops_the_same_weights_again():
    v = jnp.eye(16).reshape(1, 16, 1, 16)
    attend = jax.checkpoint(lambda v, key: fw.attention(0 * v, 0 * v, v, dropout=0.5, seed=key))
    out, pull = jax.vjp(attend, v, jax.random.key(1))
    assert 0.3 < (out == 0).mean() < 0.7
    assert_near(pull(v)[0][0, :, 0], out[0, :, 0].T)


def test_each_form_of_a_seed_draws_the_same():
    v = jnp.eye(16).reshape(1, 16, 1, 16)
    want = fw.attention(*[np.asarray(v)] * 3, dropout=0.5, seed=7)
    for seed in (7, jnp.int32(7), jax.random.key(7), jax.random.PRNGKey(7)):
        assert np.array_equal(fw.attention(v, v, v, dropout=0.5, seed=seed), want)


def draw_operands(kv_heads=2, bias_shape=(1, 4, 20, 20)):
    rng = np.random.default_rng(0)
    shapes = {
        "q": (4, 20, 4, 8),
        "k": (4, 20, kv_heads, 8),
        "v": (4, 20, kv_heads, 5),
        "bias": bias_shape,
        "sinks": (4,),
    }
    tensors = {name: jnp.asarray(realistic(rng, *shape) / 2) for name, shape in shapes.items()}
    rest = {
        "mask": fw.Causal() & fw.Segments(jnp.asarray(rng.integers(0, 2, (4, 20)))),
        "lengths": fw.Lengths.padded(*[jnp.array([20, 7, 13, 18])] * 2),
        "alibi_slopes": jnp.linspace(0, 0.2, 4),
        "seed": jax.random.key(3),
    }
    return tensors, rest


def out_and_gradients(tensors, rest, dropout=0.25):
    out, pull = jax.vjp(lambda x: fw.attention(**x, **rest, dropout=dropout), tensors)
    return out, pull(jnp.cos(out))[0]


def assert_same(got, want):
    jax.tree.map(assert_near, got, want)


@pytest.mark.parametrize(
    "name", ["q", "k", "v", "bias", "sinks", "mask", "lengths", "alibi_slopes", "seed"]
)
def test_vmap_of_any_operand(name):
    tensors, rest = draw_operands()

    def run(x):
        return out_and_gradients(
            *({**group, name: x} if name in group else group for group in (tensors, rest))
        )

    first = {**tensors, **rest}[name]
    second = jax.random.key(4) if name == "seed" else jax.tree.map(jnp.flip, first)
    stacked = jax.tree.map(lambda *x: jnp.stack(x, -1), first, second)
    want = jax.tree.map(lambda *x: jnp.stack(x), run(first), run(second))
    assert_same(jax.vmap(run, -1)(stacked), want)


def test_nested_vmaps_and_their_gradient():
    def attend(v, mask):
        return fw.attention(ZEROS[:, :1], ZEROS, v, mask)

    both = jax.vmap(jax.vmap(attend, (0, None)), (None, 0))
    values, masks = jnp.stack([VALUES, 2 * VALUES]), jnp.tri(3, dtype=bool)
    assert_values(both(values, masks), [1, 2, 1.5, 3, 2, 4])
    assert_values(jax.grad(lambda x: both(x, masks).sum())(values), [11 / 6, 5 / 6, 1 / 3] * 2)


def make_mesh(axis_type):
    return jax.make_mesh((2, 2), ("rows", "heads"), axis_types=(axis_type,) * 2)


def place(tensors, mesh):
    """Q, K and V by rows and heads. The rest stays whole, for the call to cut."""

    def spec(name, x):
        return P("rows", None, "heads" if x.shape[2] > 1 else None) if name in "qkv" else P()

    return {
        name: jax.device_put(x, NamedSharding(mesh, spec(name, x))) for name, x in tensors.items()
    }


@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit])
@pytest.mark.parametrize(
    ("kv_heads", "bias_shape"), [(2, (1, 4, 20, 20)), (4, (4, 1, 1, 20)), (1, (20, 20))]
)
def test_shards_are_not_gathered_and_drop_as_the_whole(
    axis_type, kv_heads, bias_shape, kernel_calls
):
    tensors, rest = draw_operands(kv_heads, bias_shape)
    want = jax.block_until_ready(out_and_gradients(tensors, rest))
    mesh = make_mesh(axis_type)
    with jax.set_mesh(mesh):
        tensors = place(tensors, mesh)
        compiled = jax.jit(out_and_gradients).lower(tensors, rest).compile()
        with kernel_calls(2 * 4):
            got = jax.block_until_ready(compiled(tensors, rest))
    assert_same(got, want)
    calls = [line for line in compiled.as_text().splitlines() if "custom-call(" in line]
    assert len(calls) == 2 and all(
        "f32[2,20,2,8]" in call and "f32[4,20" not in call for call in calls
    )
    assert got[0].sharding.shard_shape(got[0].shape) == (2, 20, 2, 5)


@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit])
@pytest.mark.parametrize("case", ["tokens", "per head", "odd groups"])
def test_what_cannot_be_split_is_still_right(axis_type, case):
    tensors, rest = draw_operands()
    spec = P(None, "rows", "heads") if case == "tokens" else P(None, None, "heads")
    if case == "per head":
        rest["mask"] = fw.PerHead([fw.Window(n, 0) for n in range(4)])
    want = out_and_gradients(tensors, rest)
    mesh = make_mesh(axis_type)
    with jax.set_mesh(mesh):
        tensors["q"] = jax.device_put(
            tensors["q"], P(None, None, ("rows", "heads")) if case == "odd groups" else spec
        )
        assert_same(jax.jit(out_and_gradients)(tensors, rest), want)


@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit])
def test_a_mapped_axis_may_be_sharded(axis_type):
    values = VALUES * jnp.arange(4.0).reshape(4, 1, 1, 1, 1)
    with jax.set_mesh(make_mesh(axis_type)):
        out = jax.jit(jax.vmap(lambda v: fw.attention(ZEROS[:, :1], ZEROS, v)))(
            jax.device_put(values, P("rows"))
        )
    assert_values(out, [0, 2, 4, 6])
    assert out.sharding.shard_shape(out.shape)[0] == 2


@pytest.mark.parametrize("check_vma", [True, False])
def test_shard_map(check_vma):
    tensors, _ = draw_operands(bias_shape=(20, 20))
    specs = dict.fromkeys("qkv", P("rows", None, "heads")) | {"bias": P(), "sinks": P("heads")}

    def attend(x):
        return fw.attention(**x, mask=fw.Causal())

    sharded = jax.shard_map(
        attend,
        mesh=make_mesh(AxisType.Auto),
        in_specs=(specs,),
        out_specs=specs["q"],
        check_vma=check_vma,
    )
    got, want = (
        jax.jit(jax.value_and_grad(lambda x, f=f: jnp.sin(f(x)).sum()))(tensors)
        for f in (sharded, attend)
    )
    assert_same(got, want)


def test_calls_run_on_xlas_threads_and_masks_need_no_adapter():
    code = """
import os, flashway as fw, jax
os.environ["FLASHWAY_NUM_THREADS"] = "a pool of our own would refuse this"
x = jax.numpy.ones((1, 512, 4, 64))
print(jax.jit(lambda mask: fw.attention(x, x, x, mask))(fw.Causal()).mean(), fw.stats().calls)
"""
    assert run_python("-c", code).split()[0] == "1.0"


@pytest.mark.skipif(jax.__version_info__ < (0, 10, 2), reason="these take the handler at once")
def test_a_handler_that_xla_refuses_leaves_jax_working():
    code = """
import ctypes, jax, flashway as fw
# It answers XLA's question for its version with none.
silent = ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_void_p)(lambda frame: None)
fw._core.native.library.xla_handler = lambda: jax.ffi.pycapsule(silent)
import flashway.jax
x = jax.ShapeDtypeStruct((1, 2, 1, 1), "float32")
try:
    jax.jit(fw.attention).lower(x, x, x)
except RuntimeError as error:
    print(error)
print(jax.numpy.ones(3).sum())
"""
    message = run_python("-c", code)
    assert "cannot serve the jaxlib" in message and message.endswith("3.0\n")


def test_symbolic_sizes(kernel_calls):
    def step(v):
        return jax.value_and_grad(lambda v: fw.attention(0 * v, v, v, fw.Causal()).sum())(v)

    symbolic = jax.ShapeDtypeStruct(jax.export.symbolic_shape("batch, tokens, 1, 1"), jnp.float32)
    assert jax.eval_shape(step, symbolic)[1].shape == symbolic.shape
    allowed = [jax.export.DisabledSafetyCheck.custom_call("flashway_attention")]
    exported = jax.export.export(jax.jit(step), disabled_checks=allowed)(symbolic)
    with kernel_calls(2):
        assert_values(jax.block_until_ready(exported.call(VALUES))[1], [11 / 6, 5 / 6, 1 / 3])


def test_what_cannot_be_done_is_refused():
    def loss(v, **options):
        return fw.attention(v, v, v, **options).sum()

    with pytest.raises(ValueError, match="are on cuda"):
        jax.jit(loss).trace(VALUES).lower(lowering_platforms=("cuda",))
    with pytest.raises(ValueError, match="bottom_right"):
        jax.eval_shape(lambda v: fw.attention(v[:, :1], v, v, fw.Causal()), VALUES)
    with pytest.raises(ValueError, match="needs a seed"):
        loss(VALUES, dropout=0.1)
    with pytest.raises(ValueError, match="does not fit"):
        loss(VALUES, mask=fw.Segments(np.array([0, 2**32, 2**33])))
    with pytest.raises(TypeError, match="scale is a"):
        jax.jit(lambda scale: loss(VALUES, scale=scale))(2.0)
    with pytest.raises(NotImplementedError, match="alibi_slopes"):
        jax.grad(lambda slopes: loss(VALUES, alibi_slopes=slopes))(jnp.ones(1))
    with pytest.raises(Exception, match="range within 0 to 3"):
        jax.jit(lambda n: loss(VALUES, lengths=fw.Lengths.padded(n)))(jnp.array([4])).item()
    assert_values(fw.attention(ZEROS, ZEROS, VALUES), [2] * 3)
