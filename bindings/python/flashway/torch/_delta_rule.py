"""The gated delta rule as operators in `torch.ops.flashway`, with their gradients.

Exported programs hold the two schemas below, so they are a stored format.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._core import native
from ._delta_rule_by_tokens import by_tokens
from ._frontend import is_transformed
from ._operators import library
from ._private import is_unobserved


class Call(NamedTuple):
    """Tokens are [batch, tokens, heads, ...], and states [sequences, heads, dim, V dim]."""

    q: Tensor
    k: Tensor
    v: Tensor
    g: Tensor | None
    beta: Tensor | None
    first_state: Tensor | None
    starts: Tensor | None
    scale: float | None
    normalise: bool
    v_first: bool
    """Whether the last two axes of the states are swapped."""


_DIFFERENTIABLE = 6
_CALL = (
    "Tensor q, Tensor k, Tensor v, Tensor? g, Tensor? beta, Tensor? first_state, Tensor? starts, "
    "float? scale, bool normalise, bool v_first"
)
# A result that is not asked for, or whose input was left out, is empty.
for _schema in (
    f"delta_rule({_CALL}, bool with_last_state) -> (Tensor, Tensor)",
    f"delta_rule_backward({_CALL}, Tensor d_out, Tensor? d_last_state)"
    f" -> ({', '.join(['Tensor'] * _DIFFERENTIABLE)})",
):
    library.define(_schema, tags=(torch.Tag.pt2_compliant_tag,))
_forward_operator = torch.ops.flashway.delta_rule.default
_backward_operator = torch.ops.flashway.delta_rule_backward.default


def _run(call: Call, *results: Tensor | None) -> None:
    """native/delta_rule.h has the order of the results."""
    scale = max(call.k.shape[-1], 1) ** -0.5 if call.scale is None else call.scale
    native.library.delta_rule(call[:7] + results, scale, call.normalise, call.v_first)


def _empty_results(*arguments: Any) -> tuple[Tensor, Tensor]:
    call, with_last_state = Call(*arguments[:-1]), arguments[-1]
    batch, _, heads, v_dim = call.v.shape
    sequences = batch if call.starts is None else call.starts.shape[0] - 1
    sides = (v_dim, call.k.shape[3]) if call.v_first else (call.k.shape[3], v_dim)
    shape = (sequences, heads, *sides) if with_last_state else (0,)
    return call.v.new_empty(call.v.shape), call.v.new_empty(shape, dtype=torch.float32)


def _forward(*arguments: Any) -> tuple[Tensor, Tensor]:
    out, last_state = _empty_results(*arguments)
    _run(Call(*arguments[:-1]), out, last_state if arguments[-1] else None)
    return out, last_state


def _empty_gradients(*arguments: Any) -> tuple[Tensor, ...]:
    q = arguments[0]
    inputs = arguments[:_DIFFERENTIABLE]
    return tuple(q.new_empty(0) if x is None else x.new_empty(x.shape) for x in inputs)


def _backward(*arguments: Any) -> tuple[Tensor, ...]:
    *fields, d_out, d_last_state = arguments
    gradients = _empty_gradients(*arguments)
    wanted = (None if x is None else d for d, x in zip(gradients, fields, strict=False))
    _run(Call(*fields), d_out, d_last_state, *wanted)
    return gradients


def _save(ctx: Any, inputs: Any, output: Any) -> None:
    *tensors, scale, normalise, v_first, ctx.has_last_state = inputs
    ctx.constants = scale, normalise, v_first
    ctx.save_for_backward(*tensors)
    ctx.set_materialize_grads(False)


def _differentiate(ctx: Any, d_out: Tensor | None, d_last_state: Tensor | None) -> Any:
    call = Call(*ctx.saved_tensors, *ctx.constants)
    d_out = torch.zeros_like(call.v) if d_out is None else d_out
    d_last_state = d_last_state if ctx.has_last_state else None
    if torch.is_grad_enabled():
        gradients = _differentiable_gradients(call, d_out, d_last_state)
    else:
        gradients = _backward_operator(*call, d_out, d_last_state)
    return tuple(gradients[i] if need else None for i, need in enumerate(ctx.needs_input_grad))


def _differentiable_gradients(call: Call, d_out: Tensor, d_last_state: Tensor | None) -> Any:
    given = {name: x for name, x in call._asdict().items() if isinstance(x, Tensor)}
    given.pop("starts", None)
    (_, last_state), pull_back = torch.func.vjp(lambda x: by_tokens(*call._replace(**x)), given)[:2]
    d_last_state = torch.zeros_like(last_state) if d_last_state is None else d_last_state
    (found,) = pull_back((d_out, d_last_state))
    return [found.get(name) for name in call._fields]


for _operator, _kernel, _empty in (
    (_forward_operator, _forward, _empty_results),
    (_backward_operator, _backward, _empty_gradients),
):
    library.impl(_operator, _kernel, "CPU")
    torch.library.register_fake(_operator, _empty, lib=library)
torch.library.register_autograd(_forward_operator, _differentiate, setup_context=_save, lib=library)


def delta_rule(call: Call, with_last_state: bool) -> tuple[Tensor, Tensor | None]:
    """For plain tensors on the CPU with the right numbers of axes, and a float32 state."""
    tensors = [x for x in call[: _DIFFERENTIABLE + 1] if isinstance(x, Tensor)]
    has_kernel = call.beta is None or call.beta.ndim == 3
    if has_kernel and is_unobserved(*tensors):
        out, last_state = _forward(*call, with_last_state)
    elif any(x.is_meta != call.v.is_meta for x in tensors):
        raise ValueError("flashway: some arguments are on the CPU, and some on meta")
    elif is_transformed() or not has_kernel:
        out, last_state = by_tokens(*call)
    else:
        out, last_state = _forward_operator(*call, with_last_state)
    return out, last_state if with_last_state else None
