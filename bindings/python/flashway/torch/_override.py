"""Puts flashway behind PyTorch's own attention.

The calls that PyTorch fuses reach its flash operator for CPUs, whose kernels are replaced. That
leaves autograd, Inductor and tensor subclasses seeing the operator that they know. The rest are
taken at scaled_dot_product_attention itself, before PyTorch sends them to its unfused path.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .._core.call import SerialisedCall
from .._core.codes import Wanted
from .._core.masks import Causal
from .._core.plans import Plan, planned
from .._core.serialise import serialise
from .._core.stats import count_fallback
from .._core.switch import Undo
from . import _frontend, _multi_head, _private, _sdpa
from ._operators import backward_operator, eager_backward, eager_forward

_SDPA = torch.ops.aten.scaled_dot_product_attention.default
_QKV = Wanted.D_Q | Wanted.D_K | Wanted.D_V
_SWAMPED_LSE = -3e4
"""Below this, a row's `lse` is that of a mask which gave all its keys a type's lowest number."""
_LEFT_TO_AMX = "a bfloat16 prompt on a CPU with AMX"
_LEAST_AMX_TOKENS = 64
"""With fewer queries or keys, reading them takes longer than the matmuls."""


def _suits_amx(q: Tensor, k: Tensor) -> bool:
    """PyTorch's kernel is tuned for AMX, while flashway's has not been timed on it."""
    return (
        _private.has_amx
        and q.dtype is torch.bfloat16
        and not (q.is_nested or k.is_nested)
        and q.ndim == k.ndim == 4
        and min(q.shape[2], k.shape[2]) >= _LEAST_AMX_TOKENS
    )


def _serialise(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    attn_mask: Tensor | None = None,
    scale: float | None = None,
) -> SerialisedCall:
    """For the arguments of the flash operator, whose results have the types of its inputs."""
    if dropout_p != 0:
        raise ValueError("flashway: PyTorch's flash operator for CPUs takes no dropout")
    with torch.autocast("cpu", enabled=False):
        return serialise(
            _frontend,
            q,
            k,
            v,
            Causal() if is_causal else None,
            layout="bhsd",
            scale=scale,
            bias=attn_mask,
            finite_bias_hides=False,
            positions="top_left",
        )


def _plan_flash(arguments: Any, options: dict[str, Any]) -> Plan:
    """The results have the strides that Inductor expects."""
    if _suits_amx(*arguments[:2]):
        return Plan(lambda: _LEFT_TO_AMX, ())
    call = _serialise(*arguments, **options)
    batch, heads, queries = call.batch, call.heads, call.queries
    forward = eager_forward(call, True, torch.empty_like(call.arrays[0]).stride())

    def flash(*arrays: Tensor) -> tuple[Tensor, Tensor]:
        out, lse = forward(*arrays)
        # PyTorch's own backward, which runs after deactivate(), wants 0 for a row without keys.
        stored = lse.new_empty_strided((batch, heads, queries), (queries * heads, 1, heads))
        return out, torch.nan_to_num(lse, torch.nan, torch.inf, 0, out=stored)

    return Plan(flash, call.arrays)


def _plan_flash_backward(arguments: Any, options: dict[str, Any]) -> Plan:
    d_out, q, k, v, out, lse, *rest = arguments
    if _suits_amx(q, k):
        return Plan(lambda: _LEFT_TO_AMX, ())
    call = _serialise(q, k, v, *rest, **options)
    gradients = [torch.empty_permuted(x.shape, (0, 2, 1, 3), dtype=x.dtype) for x in (q, k, v)]
    backward = eager_backward((call.arrays, call.code, call.reals), _QKV, gradients)
    has_mask = options.get("attn_mask") is not None

    def flash_backward(*arrays: Tensor) -> Any:
        # PyTorch recomputes such a row's weights from an `lse` that has lost their sum.
        if has_mask and (arrays[-2] < _SWAMPED_LSE).any():
            return "the gradient of a row that a finite mask hides wholly"
        return tuple(backward(list(arrays)))

    return Plan(flash_backward, [*call.arrays, out, lse, d_out])


def _kernel_of(make_plan: Callable[..., Plan]) -> Callable[..., Any]:
    return lambda *arguments, **options: planned(_private.settings(), make_plan, arguments, options)


def _multi_head_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    _width: int,
    heads: int,
    in_weight: Tensor,
    in_bias: Tensor,
    out_weight: Tensor,
    out_bias: Tensor,
    mask: Tensor | None = None,
    need_weights: bool = True,
    _average_weights: bool = True,
    mask_type: int | None = None,
) -> Any:
    if obstacle := _multi_head.obstacle(query, key, value, need_weights):
        return obstacle
    projections = (in_weight, in_bias, out_weight, out_bias)
    with torch.autocast("cpu", enabled=False):
        return _multi_head.self_attention(query, heads, projections, mask, mask_type), None


def _or_pytorchs(operator: Any, key: str, kernel: Callable[..., Any]) -> Callable[..., Any]:
    """Runs `kernel`, and PyTorch's own where that returns a reason or refuses the arguments."""
    original = torch.library.get_kernel(operator, key)

    def replacement(keys: Any, first: Tensor, *arguments: Any, **options: Any) -> Any:
        try:
            result = _sdpa.type_obstacle(first) or kernel(first, *arguments, **options)
        except (TypeError, ValueError):
            result = _sdpa.REFUSED
        if not isinstance(result, str):
            return result
        count_fallback(result)
        return original.call_boxed(keys, first, *arguments, **options)

    return replacement


def _differentiable_flash_backward() -> Callable[..., Any]:
    """PyTorch's flash operator has no second derivative, and flashway's has."""
    original = torch.library.get_kernel(_private.FLASH_BACKWARD, "AutogradCPU")

    def replacement(keys: Any, d_out: Tensor, *arguments: Any, **options: Any) -> Any:
        q, k, v, out, lse, *rest = arguments
        tensors = (d_out, q, k, v)
        if not _private.needs_gradients(*tensors) or _sdpa.obstacle(*tensors):
            return original.call_boxed(keys, d_out, *arguments, **options)
        call = _serialise(q, k, v, *rest, **options)
        arrays = [*call.arrays, out.detach(), lse.detach(), d_out]
        return tuple(backward_operator(arrays, _frontend.code_for_operator(call), call.reals, _QKV))

    return replacement


def _plan_route(*arguments: Any) -> Plan:
    """A call that is left to PyTorch gives the reason, or "" on the way to its flash operator."""
    query, key, value, attn_mask, dropout_p, _, _, enable_gqa = arguments
    tensors = [x for x in arguments[:4] if x is not None]
    obstacle = _sdpa.obstacle(*tensors)
    if obstacle is None and not _private.allows_flash():
        obstacle = "sdpa_kernel excludes flash attention"
    if obstacle is None and torch.compiler.is_exporting():
        obstacle = "export"  # The program then runs without flashway, and faster under the switch.
    if obstacle is not None:
        return Plan(lambda: obstacle, ())
    # PyTorch's own node in the graph keeps its rule for a wholly masked row, and lets a checkpoint
    # be recomputed after the switch is off.
    needs_theirs = attn_mask is not None or _private.has_saving_hooks()
    is_direct = _private.is_unobserved if needs_theirs else _private.are_plain
    if (
        (is_direct(*tensors) and not _suits_amx(query, key))
        or _frontend.is_transformed()  # The flash operator has no rules for transforms.
        or not _sdpa.pytorch_fuses(query, key, value, attn_mask, dropout_p, enable_gqa)
    ):
        return _sdpa.plan(*arguments)
    return Plan(lambda *_: "", tensors)


def _route(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Any:
    arguments = (query, key, value, attn_mask, dropout_p, is_causal)
    try:
        result = planned(_private.settings(), _plan_route, *arguments, scale, enable_gqa)
    except (TypeError, ValueError):  # PyTorch will say what is wrong, in its own words.
        result = _sdpa.REFUSED
    if type(result) is not str:
        return result
    # The flash operator counts its own.
    if result and query.is_cpu and not _sdpa.pytorch_fuses(*arguments[:5], enable_gqa):
        count_fallback(result)
    return _SDPA.decompose(*arguments, scale=scale, enable_gqa=enable_gqa)


def override() -> Undo:
    fused = (
        (_private.FLASH, "CPU", _kernel_of(_plan_flash)),
        (_private.FLASH_BACKWARD, "CPU", _kernel_of(_plan_flash_backward)),
        (_private.MULTI_HEAD_ATTENTION, "CPU", _multi_head_attention),
        (_private.MULTI_HEAD_ATTENTION, "NestedTensorCPU", _multi_head_attention),
    )
    return _private.replace_kernels(
        *((op, key, _or_pytorchs(op, key, kernel), True) for op, key, kernel in fused),
        (_private.FLASH_BACKWARD, "AutogradCPU", _differentiable_flash_backward(), True),
        *(
            (_SDPA, key, _route, False)
            for key in ("AutogradCPU", "CPU", _private.BEFORE_TORCH_FUNC)
        ),
    )


def count_calls_with_weights() -> Undo:
    return _private.watch_multi_head(lambda: count_fallback("need_weights=True"))
