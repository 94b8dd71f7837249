"""Forward-mode and second derivatives of flashway.attention, against the fused gradient."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType

import flashway as fw
from problems import assert_gradients, assert_near, draw_problem, realistic
from test_jax import assert_same, draw_operands, make_mesh, place


def dot(first, second):
    return sum(map(jnp.vdot, jax.tree.leaves(first), jax.tree.leaves(second)))


@pytest.mark.parametrize("seed", range(6))
def test_every_mix_of_options(seed):
    problem, rng = draw_problem(seed), np.random.default_rng(seed)
    tensors = jax.tree.map(jnp.asarray, problem.tensors)
    direction = jax.tree.map(lambda x: rng.normal(size=x.shape).astype(np.float32), tensors)
    dropout = {"dropout": 0.25, "seed": seed} if seed % 2 else {}

    def loss(x):
        out, lse = problem.call(fw.attention, jnp.asarray, x, return_lse=True, **dropout)
        return dot((out, jnp.where(problem.d_lse != 0, lse, 0)), (problem.d_out, problem.d_lse))

    def slope(x):
        return jax.jvp(loss, (x,), (direction,))[1]

    gradient = jax.jit(jax.grad(loss))
    terms = jax.tree.map(jnp.multiply, gradient(tensors), direction)
    error = jax.jit(slope)(tensors) - dot(gradient(tensors), direction)
    assert abs(error) <= 1e-3 * dot(terms, terms) ** 0.5

    def gradient_at(step):
        return gradient(jax.tree.map(lambda x, d: x + step * d, tensors, direction))

    want = jax.tree.map(lambda a, b: (a - b) / 0.02, gradient_at(0.01), gradient_at(-0.01))
    got = jax.jit(jax.grad(lambda x: dot(gradient(x), direction)))(tensors)
    assert_near(*(np.concatenate([x[name].ravel() for name in tensors]) for x in (got, want)), 5e-3)


X = jnp.asarray(realistic(np.random.default_rng(0), 3, 1, 4, 2, 3) / 2)


def ours(x):
    return jnp.sin(fw.attention(*x, fw.Causal()))


def theirs(x):
    return jnp.sin(jax.nn.dot_product_attention(*x, is_causal=True))


def total(function):
    return lambda x: function(x).sum()


def along_x(function):
    return lambda x: jax.jvp(function, (x,), (X,))[1]


TRANSFORMS = {
    "jacfwd": jax.jacfwd,
    "hessian": lambda f: jax.hessian(total(f)),
    "grad of jvp": lambda f: jax.grad(total(along_x(f))),
    "third order": lambda f: along_x(along_x(jax.grad(total(jax.checkpoint(f))))),
    "linearize": lambda f: lambda x: jax.linearize(f, x)[1](X),
    "transposed vjp": lambda f: lambda x: jax.linear_transpose(jax.vjp(f, x)[1], X[0])((X,))[0],
    "jvp of vmap": lambda f: along_x(lambda x: jax.vmap(lambda v: f((x[0], x[1], v)))(x)),
}


@pytest.mark.parametrize("name", TRANSFORMS)
def test_transformations(name):
    assert_near(*(jax.jit(TRANSFORMS[name](f))(X) for f in (ours, theirs)), 1e-4)


def test_without_jit():
    assert_near(*(along_x(jax.grad(total(f)))(X) for f in (ours, theirs)), 1e-4)


def test_a_plain_gradient_stays_fused(kernel_calls):
    gradient = jax.jit(jax.grad(total(jax.vmap(ours))))
    assert "dot_general" not in gradient.lower(X[None]).as_text()
    with kernel_calls(2):
        assert_gradients({"x": gradient(X[None])[0]}, {"x": jax.grad(total(theirs))(X)})


def test_long_sequences_go_in_chunks():
    x = jnp.asarray(realistic(np.random.default_rng(0), 3, 1, 2501, 2, 4) / 2)

    def curvature(function):
        return jax.jit(jax.grad(lambda x: jnp.square(jax.grad(total(function))(x)).sum()))

    assert_near(curvature(ours)(x), curvature(theirs)(x), 1e-3)
    longer = jax.ShapeDtypeStruct((3, 1, 32768, 2, 4), x.dtype)
    memory = curvature(ours).lower(longer).compile().memory_analysis().temp_size_in_bytes
    assert memory < 2 * 32768**2 * 4 / 10  # A tenth of the logits.


@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit])
def test_sharded_arrays(axis_type):
    tensors, rest = draw_operands()

    @jax.jit
    def curvature(x):
        gradient = jax.grad(lambda x: jnp.sin(fw.attention(**x, **rest, dropout=0.25)).sum())
        return jax.jvp(gradient, (x,), (x,))[1]

    want = curvature(tensors)
    mesh = make_mesh(axis_type)
    with jax.set_mesh(mesh):
        assert_same(curvature(place(tensors, mesh)), want)
