"""flash-linear-attention's gated delta rule and its KDA form, for PyTorch tensors on the CPU.

They have its arguments and conventions. A chunked and a recurrent function give the same result
here, and both have gradients. The arguments that only arrange a GPU's work are not needed:
`chunk_size`, `chunk_indices`, `cu_seqlens_cpu`, `disable_recompute`, `safe_gate`, `use_graph` and
`max_num_seqs`. `A_log`, `dt_bias` and `lower_bound` count only with `use_gate_in_kernel`.
"""

import math
from numbers import Real
from typing import Any

from ._core.requirements import require

require("torch")

import torch
from torch import Tensor
from torch.nn.functional import softplus

from .torch._delta_rule import Call, delta_rule
from .torch._frontend import asarray
from .torch._operators import FLOAT_TYPES

__all__ = [
    "chunk_gated_delta_rule",
    "chunk_kda",
    "fused_recurrent_gated_delta_rule",
    "fused_recurrent_kda",
]

_Results = tuple[Tensor, Tensor | None]


def _checked(name: str, x: Any, *shape: int | None) -> Tensor:
    """A size of None is any."""
    if not isinstance(x, Tensor) or x.dtype not in FLOAT_TYPES:
        found = x.dtype if isinstance(x, Tensor) else type(x).__name__
        raise TypeError(
            f"flashway: {name} is {found}; expected a tensor of float32, bfloat16 or float16"
        )
    if x.ndim != len(shape) or any(
        size is not None and size != found for size, found in zip(shape, x.shape, strict=True)
    ):
        expected = ", ".join("any" if size is None else str(size) for size in shape)
        raise ValueError(f"flashway: {name} has the shape {list(x.shape)}; expected [{expected}]")
    return asarray(name, x)


def _operands(q: Any, k: Any, v: Any) -> tuple[Tensor, Tensor, Tensor]:
    v = _checked("v", v, None, None, None, None)
    k = _checked("k", k, *v.shape[:2], None, None)
    q = _checked("q", q, *k.shape)
    if not q.dtype is k.dtype is v.dtype:
        raise TypeError(
            f"flashway: q, k and v are {q.dtype}, {k.dtype} and {v.dtype}; expected one type"
        )
    return q, k, v


def _refuse(**options: Any) -> None:
    for name, value in options.items():
        if value is not None and value is not False:
            raise NotImplementedError(f"flashway: the delta rule does not take {name}")


def _parameter(name: str, x: Any, shape: tuple[int, ...]) -> Tensor:
    flat = x.flatten() if isinstance(x, Tensor) else x
    return _checked(name, flat, math.prod(shape)).double().view(shape)


def _starts(cu_seqlens: Any, v: Tensor) -> Tensor | None:
    if cu_seqlens is None:
        return None
    starts = asarray("cu_seqlens", cu_seqlens)
    if starts.dtype not in (torch.int32, torch.int64) or starts.ndim != 1 or starts.shape[0] == 0:
        raise TypeError("flashway: expected cu_seqlens to be one or more int32 or int64")
    if v.shape[0] != 1:
        raise ValueError(f"flashway: cu_seqlens needs a batch of 1, but v has {v.shape[0]} rows")
    return starts


def _without_unused(x: Tensor, starts: Tensor | None) -> Tensor:
    """Zeros for the tokens outside all sequences, where a gradient of 0 times NaN would be NaN."""
    if starts is None:
        return x
    tokens = torch.arange(x.shape[1], device=x.device).view(-1, *[1] * (x.ndim - 2))
    return x.where((tokens >= starts[:1]) & (tokens < starts[-1:]), 0)


def _gate(
    g: Any,
    shape: tuple[int, ...],
    starts: Tensor | None,
    in_kernel: bool,
    a_log: Tensor | None,
    dt_bias: Tensor | None,
    lower_bound: float | None = None,
) -> Tensor | None:
    """The logarithm of the decay. Its factors are doubles, as each may leave float's range."""
    if not in_kernel:
        return None if g is None else _checked("g", g, *shape)
    raw = _without_unused(_checked("g", g, *shape), starts)
    raw = raw.double() if dt_bias is None else raw + _parameter("dt_bias", dt_bias, shape[2:])
    for_each_head = (shape[2], *[1] * len(shape[3:]))
    rate = 1.0 if a_log is None else _parameter("A_log", a_log, for_each_head).exp()
    gate = -rate * softplus(raw) if lower_bound is None else lower_bound * (rate * raw).sigmoid()
    return gate.float()


def _beta(
    beta: Any, v: Tensor, starts: Tensor | None, is_logit: bool, up_to_two: bool
) -> Tensor | None:
    if up_to_two and not is_logit:
        raise ValueError("flashway: allow_neg_eigval needs use_beta_sigmoid_in_kernel")
    if beta is None:
        if not is_logit:
            return None
        beta = v.new_ones(v.shape[:3])
    beta = _checked("beta", beta, *v.shape[: 4 if getattr(beta, "ndim", 0) == 4 else 3])
    if not is_logit:
        return beta
    return (2 if up_to_two else 1) * _without_unused(beta, starts).float().sigmoid()


def _refuse_beta_per_channel(beta: Any) -> None:
    if isinstance(beta, Tensor) and beta.ndim == 4:
        raise ValueError(
            f"flashway: beta has the shape {list(beta.shape)}; "
            "only the fused_recurrent functions take one for each channel"
        )


def _run(call: Call, with_last_state: bool) -> _Results:
    """Checks the scale and the state, which are still as the caller gave them."""
    scale, state, (sequences, _, heads, v_dim) = call.scale, call.first_state, call.v.shape
    if scale is not None and (isinstance(scale, bool) or not isinstance(scale, Real)):
        raise TypeError(f"flashway: scale is {scale!r}; expected a number")
    if call.starts is not None:
        sequences = call.starts.shape[0] - 1
    if state is not None:
        sides = (v_dim, call.k.shape[3]) if call.v_first else (call.k.shape[3], v_dim)
        state = _checked("initial_state", state, sequences, heads, *sides).float()
    scale = None if scale is None else float(scale)
    return delta_rule(Call(*call[:5], state, call.starts, scale, *call[8:]), bool(with_last_state))


def chunk_gated_delta_rule(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
    use_beta_sigmoid_in_kernel: bool = False,
    allow_neg_eigval: bool = False,
    state_v_first: bool = False,
    cu_seqlens: Tensor | None = None,
    cu_seqlens_cpu: Tensor | None = None,
    chunk_indices: Tensor | None = None,
    cp_context: None = None,
    return_intermediate_states: bool = False,
    disable_recompute: bool = False,
    use_graph: bool = False,
    max_num_seqs: int | None = None,
    *,
    use_gate_in_kernel: bool = False,
    A_log: Tensor | None = None,  # noqa: N803
    dt_bias: Tensor | None = None,
    chunk_size: int = 64,
) -> _Results:
    """The output and the final state or None. `g` and `beta` are [batch, tokens, heads]."""
    _refuse(cp_context=cp_context, return_intermediate_states=return_intermediate_states)
    _refuse_beta_per_channel(beta)
    states = scale, initial_state, output_final_state, use_qk_l2norm_in_kernel
    gates = use_gate_in_kernel, A_log, dt_bias, use_beta_sigmoid_in_kernel, allow_neg_eigval
    rest = *states, *gates, state_v_first, cu_seqlens
    return fused_recurrent_gated_delta_rule(q, k, v, g, None, None, beta, *rest)


def fused_recurrent_gated_delta_rule(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor | None = None,
    gk: Tensor | None = None,
    gv: None = None,
    beta: Tensor | None = None,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
    use_gate_in_kernel: bool = False,
    A_log: Tensor | None = None,  # noqa: N803
    dt_bias: Tensor | None = None,
    use_beta_sigmoid_in_kernel: bool = False,
    allow_neg_eigval: bool = False,
    state_v_first: bool = False,
    cu_seqlens: Tensor | None = None,
) -> _Results:
    """The same, with `gk` as a gate for each channel of k. `beta` may have the shape of v."""
    _refuse(gv=gv)
    if use_gate_in_kernel and A_log is None:
        raise ValueError("flashway: use_gate_in_kernel needs A_log")
    q, k, v = _operands(q, k, v)
    starts = _starts(cu_seqlens, v)
    g = _gate(g, v.shape[:3], starts, use_gate_in_kernel, A_log, dt_bias)
    if gk is not None:
        gk = _checked("gk", gk, *v.shape[:3], k.shape[3])
        g = gk if g is None else gk.float() + g[..., None]
    beta = _beta(beta, v, starts, use_beta_sigmoid_in_kernel, allow_neg_eigval)
    flags = bool(use_qk_l2norm_in_kernel), bool(state_v_first)
    return _run(Call(q, k, v, g, beta, initial_state, starts, scale, *flags), output_final_state)


def chunk_kda(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
    use_gate_in_kernel: bool = False,
    use_beta_sigmoid_in_kernel: bool = False,
    allow_neg_eigval: bool = False,
    safe_gate: bool = False,
    lower_bound: float | None = None,
    disable_recompute: bool = False,
    return_intermediate_states: bool = False,
    state_v_first: bool = False,
    cu_seqlens: Tensor | None = None,
    cu_seqlens_cpu: Tensor | None = None,
    cp_context: None = None,
    use_graph: bool = False,
    max_num_seqs: int | None = None,
    *,
    A_log: Tensor | None = None,  # noqa: N803
    dt_bias: Tensor | None = None,
    chunk_size: int = 64,
) -> _Results:
    """Kimi's form, whose `g` is [batch, tokens, heads, dim]."""
    _refuse(cp_context=cp_context, return_intermediate_states=return_intermediate_states)
    if safe_gate and use_gate_in_kernel and lower_bound is None:
        raise ValueError("flashway: safe_gate with use_gate_in_kernel needs lower_bound")
    if use_gate_in_kernel and A_log is None and lower_bound is None:
        raise ValueError("flashway: use_gate_in_kernel needs A_log or lower_bound")
    _refuse_beta_per_channel(beta)
    states = scale, initial_state, output_final_state, use_qk_l2norm_in_kernel
    gates = use_gate_in_kernel, use_beta_sigmoid_in_kernel, allow_neg_eigval, lower_bound
    return fused_recurrent_kda(
        q, k, v, g, beta, A_log, dt_bias, *states, *gates, state_v_first, cu_seqlens
    )


def fused_recurrent_kda(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    A_log: Tensor | None = None,  # noqa: N803
    dt_bias: Tensor | None = None,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
    use_gate_in_kernel: bool = False,
    use_beta_sigmoid_in_kernel: bool = False,
    allow_neg_eigval: bool = False,
    lower_bound: float | None = None,
    state_v_first: bool = False,
    cu_seqlens: Tensor | None = None,
) -> _Results:
    """`chunk_kda`, with its arguments in another order. `beta` may have the shape of v."""
    q, k, v = _operands(q, k, v)
    starts = _starts(cu_seqlens, v)
    gate = _gate(
        g, (*v.shape[:3], k.shape[3]), starts, use_gate_in_kernel, A_log, dt_bias, lower_bound
    )
    beta = _beta(beta, v, starts, use_beta_sigmoid_in_kernel, allow_neg_eigval)
    flags = bool(use_qk_l2norm_in_kernel), bool(state_v_first)
    return _run(Call(q, k, v, gate, beta, initial_state, starts, scale, *flags), output_final_state)
