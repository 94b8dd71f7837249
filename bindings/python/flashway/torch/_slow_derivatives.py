"""Forward-mode and higher derivatives, from _core/unfused.py.

Attention is a sum of *terms*, one for each chunk of queries, and so is each of its derivatives.
`sum_of` evaluates such a sum and saves only its inputs, so a derivative of any order needs memory
for the pairs of one chunk at a time.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from .._core import unfused
from .._core.settings import gradient_bits, settings_of
from . import _private
from ._operators import Code, Reals, pairs_operator

Term = Callable[..., tuple[Tensor, ...]]


def attention_terms(arrays: Sequence[Tensor], code: Code, reals: Reals) -> list[Term]:
    """Functions of the call's arrays that add up to its output and `lse`, in float32."""
    settings = settings_of(code, reals)
    batch, heads, queries, keys = shape = unfused.pairs_shape(settings, *arrays[:2])
    size, differentiable = unfused.chunk_size(shape), len(gradient_bits(code))

    def term_from(first: int) -> Term:
        count = min(size, queries - first)

        def term(*arrays: Tensor) -> tuple[Tensor, ...]:
            constants = [*(x.detach() for x in arrays), torch.tensor(first, device="cpu")]
            pairs = pairs_operator(constants, code, reals, (batch, heads, count, keys))
            chunk = unfused.chunk_of(
                settings, arrays[:differentiable], lambda x, axis: x.narrow(axis, first, count)
            )
            with torch.autocast("cpu", enabled=False):
                out, lse = unfused.attend_chunk(
                    torch, Tensor.detach, settings, [x.float() for x in chunk], *pairs
                )
            around = (first, queries - first - count)
            inner_axes = (0, 0) if settings.heads_first else (0, 0, 0, 0)
            pad = torch.nn.functional.pad
            return pad(out, (*inner_axes, *around)), pad(lse, around)

        return term

    return [term_from(first) for first in range(0, max(queries, 1), size)]


def pulled_back(term: Term, inputs: int, places: Sequence[int]) -> Term:
    """Takes the term's inputs and then cotangents, and gives the gradients of those at `places`."""

    def gradients(*arguments: Tensor) -> tuple[Tensor, ...]:
        function, primals = _of_some(term, arguments[:inputs], places)
        results, pull_back = torch.func.vjp(function, *primals)
        cotangents = zip(arguments[inputs:], results, strict=True)
        return tuple(pull_back(tuple(x.to(result.dtype) for x, result in cotangents)))

    return gradients


def pushed_forward(term: Term, inputs: int, places: Sequence[int]) -> Term:
    """Takes the term's inputs and then tangents of those at `places`, and gives its tangents.

    It transposes the pullback, since PyTorch cannot start forward mode within `forward_ad`.
    """

    def tangents(*arguments: Tensor) -> tuple[Tensor, ...]:
        function, primals = _of_some(term, arguments[:inputs], places)
        results, pull_back = torch.func.vjp(function, *primals)
        _, push_forward = torch.func.vjp(pull_back, tuple(map(torch.zeros_like, results)))
        return tuple(push_forward(tuple(x.float() for x in arguments[inputs:]))[0])

    return tangents


def _of_some(
    term: Term, inputs: Sequence[Tensor], places: Sequence[int]
) -> tuple[Term, list[Tensor]]:
    """The term as a function of the inputs at `places`, and those in float32."""

    def function(*some: Tensor) -> tuple[Tensor, ...]:
        chosen = dict(zip(places, some, strict=True))
        return term(*(chosen[i].to(x.dtype) if i in chosen else x for i, x in enumerate(inputs)))

    return function, [inputs[i].float() for i in places]


def gradients_of(
    terms: Sequence[Term],
    inputs: Sequence[Tensor],
    needed: Sequence[bool],
    cotangents: Sequence[Tensor],
) -> list[Tensor | None]:
    """For a `backward` method: the gradient of each input that needs one."""
    places = [i for i, need in enumerate(needed) if need]
    derived = [pulled_back(term, len(inputs), places) for term in terms]
    found = dict(zip(places, sum_of(derived, *inputs, *cotangents), strict=True))
    return [found[i].to(x.dtype) if i in found else None for i, x in enumerate(inputs)]


def tangents_of(
    terms: Sequence[Term], inputs: Sequence[Tensor], tangents: Sequence[Tensor | None]
) -> tuple[Tensor, ...]:
    """For a `jvp` method: the tangents of the results, in float32."""
    given = {i: x for i, x in enumerate(tangents) if x is not None and x.is_floating_point()}
    derived = [pushed_forward(term, len(inputs), list(given)) for term in terms]
    with _private.outer_tangents_followed():
        primals = [torch.autograd.forward_ad.unpack_dual(x).primal for x in inputs]
        return sum_of(derived, *primals, *given.values())


@dataclass
class _Terms:
    """torch.func would look for tensors in a plain list."""

    terms: Sequence[Term]


class _Sum(torch.autograd.Function):
    @staticmethod
    def forward(held: _Terms, *inputs: Tensor) -> tuple[Tensor, ...]:
        first, *rest = held.terms
        totals = first(*inputs)
        for term in rest:
            totals = tuple(map(torch.add, totals, term(*inputs)))
        return tuple(x.clone() for x in totals)  # A Function may not return a view.

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        ctx.terms = inputs[0].terms
        ctx.save_for_backward(*inputs[1:])
        ctx.save_for_forward(*inputs[1:])

    @staticmethod
    def backward(ctx: Any, *cotangents: Tensor) -> tuple[Tensor | None, ...]:
        needed = ctx.needs_input_grad[1:]
        return None, *gradients_of(ctx.terms, ctx.saved_tensors, needed, cotangents)

    @staticmethod
    def jvp(ctx: Any, _: None, *tangents: Tensor | None) -> tuple[Tensor, ...]:
        return tangents_of(ctx.terms, ctx.saved_tensors, tangents)

    @staticmethod
    def vmap(_: Any, in_dims: Any, held: _Terms, *inputs: Tensor) -> Any:
        totals = sum_of([torch.vmap(term, in_dims[1:]) for term in held.terms], *inputs)
        return totals, (0,) * len(totals)


def sum_of(terms: Sequence[Term], *inputs: Tensor) -> tuple[Tensor, ...]:
    return tuple(_Sum.apply(_Terms(terms), *inputs))
