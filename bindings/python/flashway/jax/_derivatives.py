"""The primitive's derivatives.

The JVP of FORWARD is the linear step TANGENT. Reverse mode transposes that step into the fused
BACKWARD. Forward mode and higher derivatives run in JAX's own operations.
"""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.interpreters import ad

from .._core import codes
from .._core.native import Array
from .._core.settings import gradient_bits
from ._primitive import TANGENT, Step, primitive
from ._unfused import run_unfused, with_replaced


def _jvp(operands: Sequence[Array], tangents: Sequence[Any], step: Step) -> Any:
    results = primitive.bind(*operands, step=step)
    # The saved out and lse are functions of the arrays, whose tangents already account for them.
    saved = () if step.step == codes.Step.FORWARD else (step.arrays, step.arrays + 1)
    places = [
        place
        for place, (x, tangent) in enumerate(zip(operands, tangents, strict=True))
        if type(tangent) is not ad.Zero and jnp.issubdtype(x.dtype, jnp.floating)
        if place not in saved
    ]
    bits = gradient_bits(step.code)
    if any(len(bits) <= place < step.arrays for place in places):
        raise NotImplementedError("flashway: alibi_slopes have no gradient; stop it, or use a bias")
    if not places or step.step == codes.Step.TOP_KEYS:
        return results, [ad.Zero(jax.typeof(x).to_tangent_aval()) for x in results]
    given = [tangents[place] for place in places]
    if step.step != codes.Step.FORWARD:
        function = with_replaced(lambda *x: run_unfused(step, *x), operands, places)
        return results, jax.jvp(function, [operands[place] for place in places], given)[1]
    tangent_step = dataclasses.replace(
        step,
        step=TANGENT,
        axes=(*step.axes, *(step.axes[place] for place in places), *step.axes[-2:]),
        wanted=sum(bits[place] for place in places),
    )
    return results, primitive.bind(*operands, *results, *given, step=tangent_step)


def _transpose_tangent(cotangents: Sequence[Any], operands: Sequence[Any], step: Step) -> list[Any]:
    known, tangents = operands[: step.arrays + 2], operands[step.arrays + 2 :]
    unknown = {
        place: tangent.aval
        for place, tangent in zip(step.wanted_places(), tangents, strict=True)
        if ad.is_undefined_primal(tangent)
    }
    d_out, d_lse = cotangents
    given = [ad.instantiate_zeros(d_out).astype(known[0].dtype)]
    wanted = sum(gradient_bits(step.code)[place] for place in unknown)
    if type(d_lse) is not ad.Zero:
        given.append(d_lse)
        wanted += codes.Wanted.D_LSE
    mapped_sizes = step.results[0][0][: step.mapped]
    backward = dataclasses.replace(
        step,
        step=codes.Step.BACKWARD,
        axes=(
            *step.axes[: len(known)],
            *step.axes[-2:][: len(given)],
            *(step.axes[place] for place in unknown),
        ),
        results=tuple(
            # The gradients of the bias and the sinks are float32.
            (mapped_sizes + x.shape[step.mapped :], x.dtype if place < 3 else jnp.dtype("float32"))
            for place, x in unknown.items()
        ),
        wanted=wanted,
    )
    gradients = {}
    for (place, x), found in zip(
        unknown.items(), primitive.bind(*known, *given, step=backward), strict=True
    ):
        shared = tuple(axis for axis in range(step.mapped) if x.shape[axis] == 1)
        gradients[place] = (found.sum(shared, keepdims=True) if shared else found).astype(x.dtype)
    return [None] * len(known) + [gradients.get(place) for place in step.wanted_places()]


def _transpose(cotangents: Sequence[Any], *operands: Any, step: Step) -> list[Any]:
    if step.step == TANGENT:
        return _transpose_tangent(cotangents, operands, step)
    # BACKWARD is linear in d_out and d_lse, so its VJP at any point is its transpose.
    places = [place for place, x in enumerate(operands) if ad.is_undefined_primal(x)]
    function = with_replaced(lambda *x: run_unfused(step, *x), operands, places)
    _, pull = jax.vjp(function, *(ad.zeros_like_aval(operands[place].aval) for place in places))
    found = dict(zip(places, pull(list(map(ad.instantiate_zeros, cotangents))), strict=True))
    return [found.get(place) for place in range(len(operands))]


ad.primitive_jvps[primitive] = _jvp
ad.primitive_transposes[primitive] = _transpose
