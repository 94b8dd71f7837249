"""The operators' derivatives. Gradients come from the kernels, and all others by the slow path.

Each operator runs an `autograd.Function` under two dispatch keys: one for autograd, and one that
comes before the transforms of torch.func. So compiled and exported programs have them all too.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NoReturn

import torch
from torch import Tensor

from .._core.call import SerialisedCall
from .._core.codes import Wanted
from .._core.plans import Plan, planned
from .._core.settings import gradient_bits
from . import _private
from . import _slow_derivatives as slow
from ._operators import (
    Code,
    Reals,
    backward_operator,
    eager_backward,
    forward_operator,
    key_scores_operator,
    library,
    slice_by_slice,
    top_keys_operator,
    weights_operator,
)


@dataclass
class _Constants:
    """An operator and its arguments that are no tensors, where torch.func does not look."""

    operator: Any
    code: Code
    reals: Reals
    more: tuple[Any, ...]

    def run(self, arrays: Sequence[Tensor]) -> list[Tensor]:
        results: list[Tensor] = self.operator(list(arrays), self.code, self.reals, *self.more)
        return results


class _Operator(torch.autograd.Function):
    @staticmethod
    def forward(constants: _Constants, *arrays: Tensor) -> tuple[Tensor, ...]:
        with _private.below_autograd():
            return tuple(constants.run(arrays))

    @staticmethod
    def vmap(info: Any, in_dims: Any, constants: _Constants, *arrays: Tensor) -> Any:
        results = slice_by_slice(constants.run, info.batch_size, arrays, in_dims[1:])
        return tuple(results), (0,) * len(results)


def _refuse_slopes(code: Code, has_derivative: Sequence[bool]) -> None:
    if any(has_derivative[len(gradient_bits(code)) :]):
        raise NotImplementedError(
            "flashway: alibi_slopes have no gradient; detach them, or use a bias"
        )


def _plan_backward(
    code: Code, reals: Reals, needed: Any, saved: Any, d_out: Tensor | None, d_lse: Tensor | None
) -> Plan:
    *arrays, out, lse = saved
    wanted = sum(bit for bit, need in zip(gradient_bits(code), needed, strict=False) if need)
    given = [(torch.zeros_like(out) if d_out is None else d_out).to(arrays[0].dtype)]
    if d_lse is not None:
        given.append(d_lse)
        wanted += Wanted.D_LSE
    if _private.is_unobserved(*saved, *given):
        run = eager_backward((arrays, code, reals), wanted)
    else:
        run, out, lse = backward_operator, out.detach(), lse.detach()
    types = [x.dtype if need else None for x, need in zip(arrays, needed, strict=True)]

    def backward(*tensors: Tensor) -> tuple[Tensor | None, ...]:
        found = iter(run(list(tensors), code, reals, wanted))
        gradients: list[Any] = [dtype and next(found) for dtype in types]
        for place in range(3, len(types)):  # Those of the bias and the sinks come in float32.
            gradients[place] = types[place] and gradients[place].to(types[place])
        return None, *gradients

    return Plan(backward, [*arrays, out, lse, *(x.resolve_neg() for x in given)])


class _Forward(_Operator):
    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Sequence[Tensor]) -> None:
        ctx.constants, *arrays = inputs
        _refuse_slopes(ctx.constants.code, [x.requires_grad for x in arrays])
        ctx.out_type = output[0].dtype
        ctx.save_for_backward(*arrays, *output)
        ctx.save_for_forward(*arrays, *output)
        ctx.set_materialize_grads(False)

    @staticmethod
    def backward(ctx: Any, d_out: Tensor | None, d_lse: Tensor | None) -> Any:
        call = ctx.constants.code, ctx.constants.reals, ctx.needs_input_grad[1:], ctx.saved_tensors
        return planned(_private.settings(), _plan_backward, *call, d_out, d_lse)

    @staticmethod
    def jvp(ctx: Any, _: None, *tangents: Tensor | None) -> tuple[Tensor, Tensor]:
        arrays, constants = ctx.saved_tensors[:-2], ctx.constants
        _refuse_slopes(constants.code, [x is not None and x.is_floating_point() for x in tangents])
        terms = slow.attention_terms(arrays, constants.code, constants.reals)
        out, lse = slow.tangents_of(terms, arrays, tangents)
        with _private.outer_tangents_followed():
            return out.to(ctx.out_type), lse


class _EagerForward(torch.autograd.Function):
    """For plain tensors. Without a `setup_context`, `apply` takes a fraction of the time."""

    @staticmethod
    def forward(ctx: Any, plan: tuple[_Constants, Callable[..., Any]], *arrays: Tensor) -> Any:
        ctx.constants, forward = plan
        results = forward(*arrays)
        ctx.save_for_backward(*arrays, *results)
        ctx.set_materialize_grads(False)
        return results

    backward = staticmethod(_Forward.backward)


def with_gradients(call: SerialisedCall, forward: Callable[..., Any]) -> Callable[..., Any]:
    _refuse_slopes(call.code, [x.requires_grad for x in call.arrays])
    constants = _Constants(forward_operator, call.code, call.reals, ())
    return partial(_EagerForward.apply, (constants, forward))


class _Backward(_Operator):
    """Its slow form recomputes the output and `lse`, so their own derivatives count for nothing."""

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Sequence[Tensor]) -> None:
        ctx.constants, ctx.types = inputs[0], [x.dtype for x in output]
        ctx.save_for_backward(*inputs[1:])
        ctx.save_for_forward(*inputs[1:])

    @staticmethod
    def terms(ctx: Any) -> list[slow.Term]:
        code, reals, (wanted,) = ctx.constants.code, ctx.constants.reals, ctx.constants.more
        inputs = ctx.saved_tensors
        own = len(inputs) - (4 if wanted & Wanted.D_LSE else 3)
        places = [place for place, bit in enumerate(gradient_bits(code)) if wanted & bit]

        def of_all_inputs(term: slow.Term) -> slow.Term:
            def gradients(*inputs: Tensor) -> tuple[Tensor, ...]:
                lse, d_out, *d_lse = inputs[own + 1 :]
                cotangents = (d_out, d_lse[0] if d_lse else torch.zeros_like(lse))
                return slow.pulled_back(term, own, places)(*inputs[:own], *cotangents)

            return gradients

        return [of_all_inputs(term) for term in slow.attention_terms(inputs[:own], code, reals)]

    @staticmethod
    def backward(ctx: Any, *cotangents: Tensor) -> tuple[Tensor | None, ...]:
        needed = ctx.needs_input_grad[1:]
        return None, *slow.gradients_of(_Backward.terms(ctx), ctx.saved_tensors, needed, cotangents)

    @staticmethod
    def jvp(ctx: Any, _: None, *tangents: Tensor | None) -> tuple[Tensor, ...]:
        found = slow.tangents_of(_Backward.terms(ctx), ctx.saved_tensors, tangents)
        with _private.outer_tangents_followed():
            return tuple(x.to(dtype) for x, dtype in zip(found, ctx.types, strict=True))


class _Weights(_Operator):
    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Sequence[Tensor]) -> None:
        pass

    @staticmethod
    def backward(*_: Any) -> NoReturn:
        raise NotImplementedError("flashway: the weights have no gradient; detach q, k and lse")

    jvp = backward


class _KeyScores(_Weights):
    @staticmethod
    def backward(*_: Any) -> NoReturn:
        raise NotImplementedError("flashway: key_scores has no gradient; detach q, k and weights")

    jvp = backward


class _TopKeys(_Operator):
    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Sequence[Tensor]) -> None:
        ctx.mark_non_differentiable(*output)

    @staticmethod
    def jvp(*_: Any) -> tuple[None]:
        return (None,)


def _register(operator: Any, function: type[_Operator]) -> None:
    def differentiable(arrays: list[Tensor], code: Code, reals: Reals, *more: Any) -> list[Tensor]:
        return list(function.apply(_Constants(operator, code, reals, more), *arrays))

    def for_autograd(arrays: list[Tensor], *rest: Any) -> Any:
        if _private.needs_gradients(*arrays) or _private.is_in_forward_mode():
            return differentiable(arrays, *rest)
        with _private.below_autograd():
            return operator(arrays, *rest)

    def for_torch_func(arrays: list[Tensor], *rest: Any) -> list[Tensor]:
        if any(_private.functionalizing_levels()[-1:]):  # That takes no autograd.Function.
            return _private.below_functionalize(operator, arrays, *rest)
        return differentiable(arrays, *rest)

    library.impl(operator, for_autograd, "Autograd")
    library.impl(operator, for_torch_func, _private.BEFORE_TORCH_FUNC)


_register(forward_operator, _Forward)
_register(backward_operator, _Backward)
_register(weights_operator, _Weights)
_register(key_scores_operator, _KeyScores)
_register(top_keys_operator, _TopKeys)
