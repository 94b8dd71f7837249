"""The operators' derivatives, for autograd and for torch.func, which needs Functions."""

from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor

from .._core import native
from .._core.serialise import gradient_bits
from ._operators import backward_operator, forward_operator, weights_operator


def _save(ctx: Any, inputs: Any, output: Sequence[Tensor]) -> None:
    arrays, ctx.code, ctx.reals = inputs
    ctx.save_for_backward(*arrays, *output)
    ctx.set_materialize_grads(False)


def _gradients(
    ctx: Any,
    incoming: Sequence[Tensor | None],
    needed: Sequence[bool],
    operator: Callable[..., Any],
) -> list[Tensor | None]:
    *arrays, out, lse = ctx.saved_tensors
    d_out, d_lse = incoming
    wanted = sum(bit for bit, need in zip(gradient_bits(ctx.code), needed, strict=False) if need)
    given = [out, lse, (torch.zeros_like(out) if d_out is None else d_out).to(arrays[0].dtype)]
    if d_lse is not None:
        given.append(d_lse)
        wanted += native.LSE
    found = iter(operator(arrays + given, ctx.code, ctx.reals, wanted))
    return [
        next(found).to(x.dtype) if need else None for x, need in zip(arrays, needed, strict=True)
    ]


def _refuse_weights_gradient(*_: Any) -> NoReturn:
    raise NotImplementedError("flashway: the weights have no gradient; detach q, k and lse")


def _refuse_second_derivative(*_: Any) -> NoReturn:
    raise NotImplementedError("flashway: attention has no second derivative")


torch.library.register_autograd(
    forward_operator,
    lambda ctx, incoming: (
        _gradients(ctx, incoming, ctx.needs_input_grad[0], backward_operator),
        None,
        None,
    ),
    setup_context=_save,
)
torch.library.register_autograd(backward_operator, _refuse_second_derivative)
torch.library.register_autograd(weights_operator, _refuse_weights_gradient)


class _Backward(torch.autograd.Function):
    generate_vmap_rule = True
    backward = jvp = staticmethod(_refuse_second_derivative)

    @staticmethod
    def forward(settings: "Settings", wanted: int, *arrays: Tensor) -> tuple[Tensor, ...]:
        return tuple(backward_operator(list(arrays), settings.code, settings.reals, wanted))

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        pass


class Settings:
    """A program's constants, in an object that torch.func does not look into."""

    def __init__(self, code: Sequence[int], reals: Sequence[float]) -> None:
        self.code, self.reals = code, reals


class Attention(torch.autograd.Function):
    generate_vmap_rule = True

    @staticmethod
    def forward(settings: Settings, *arrays: Tensor) -> tuple[Tensor, ...]:
        return tuple(forward_operator(list(arrays), settings.code, settings.reals))

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Sequence[Tensor]) -> None:
        _save(ctx, (inputs[1:], inputs[0].code, inputs[0].reals), output)

    @staticmethod
    def backward(ctx: Any, *incoming: Tensor | None) -> tuple[Tensor | None, ...]:
        def operator(arrays: list[Tensor], code: Any, reals: Any, wanted: int) -> Any:
            return _Backward.apply(Settings(code, reals), wanted, *arrays)

        return None, *_gradients(ctx, incoming, ctx.needs_input_grad[1:], operator)

    @staticmethod
    def jvp(*_: Any) -> NoReturn:
        raise NotImplementedError("flashway: attention has no forward-mode derivative")
