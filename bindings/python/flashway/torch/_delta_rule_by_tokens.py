"""The gated delta rule in PyTorch's own operations, for the derivatives that the kernels lack."""

import torch
from torch import Tensor

from .._core.stats import count_fallback


def by_tokens(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor | None,
    beta: Tensor | None,
    first_state: Tensor | None,
    starts: Tensor | None,
    scale: float | None,
    normalise: bool,
    v_first: bool,
) -> tuple[Tensor, Tensor]:
    """The output and the last state. Autograd keeps a state for each token of it."""
    if not torch.compiler.is_compiling():
        count_fallback("a higher derivative or a transform of the delta rule")
    batch, tokens, heads, v_dim = v.shape
    dim = k.shape[-1]
    q, k = (x.float().repeat_interleave(heads // k.shape[2], 2)[..., None] for x in (q, k))
    if normalise:
        q, k = (x * (x.square().sum(-2, keepdim=True) + 1e-6).rsqrt() for x in (q, k))
    q = q * (dim**-0.5 if scale is None else scale)
    ones = k.new_ones(batch, tokens, heads)
    decay = ones if g is None else g.float().exp()
    decay = decay[..., None] if decay.ndim == 4 else decay[..., None, None]
    beta = (ones if beta is None else beta.float())[..., None, None]
    steps = list(
        zip(*(x.unbind(1) for x in (q, k, v.float()[..., None, :], decay, beta)), strict=True)
    )

    bounds = [0, tokens] if starts is None else starts.tolist()
    if bounds != sorted(bounds) or bounds[0] < 0 or bounds[-1] > tokens:
        raise ValueError(f"flashway: cu_seqlens is {bounds}; expected it to rise within {tokens}")
    if first_state is None:
        first_state = k.new_zeros(batch * (len(bounds) - 1), heads, dim, v_dim)
    elif v_first:
        first_state = first_state.mT
    outs, last_states = [k.new_zeros(batch, bounds[0], heads, v_dim)], []
    for state, begin, end in zip(first_state.split(batch), bounds[:-1], bounds[1:], strict=True):
        for query, key, value, kept, rate in steps[begin:end]:
            state = kept * state
            state = state + rate * key * (value - (key * state).sum(-2, keepdim=True))
            outs.append((query * state).sum(-2)[:, None])
        last_states.append(state.mT if v_first else state)
    outs.append(k.new_zeros(batch, tokens - bounds[-1], heads, v_dim))
    return torch.cat(outs, 1).to(v.dtype), torch.cat(last_states)
