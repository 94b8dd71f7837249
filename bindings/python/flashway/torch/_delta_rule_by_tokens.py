"""The gated delta rule in PyTorch's own operations, for what the kernels lack."""

import itertools
import math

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
    """The output and the last state. Autograd keeps a state for each token of it.

    `beta` may have a number for each channel of V.
    """
    batch, tokens, heads, v_dim = v.shape
    key_heads, dim = k.shape[2:]
    if key_heads == 0 or heads % key_heads:
        raise ValueError(f"flashway: k has {key_heads} heads; expected them to divide v's {heads}")
    if scale is not None and not math.isfinite(scale):
        raise ValueError(f"flashway: scale is {scale}; expected a finite number")
    bounds = [0, tokens] if starts is None else starts.tolist()
    if bounds != sorted(bounds) or bounds[0] < 0 or bounds[-1] > tokens:
        raise ValueError(f"flashway: cu_seqlens is {bounds}; expected it to rise within {tokens}")
    if not torch.compiler.is_compiling():
        count_fallback(
            "a beta for each channel of V"
            if beta is not None and beta.ndim == 4
            else "a higher derivative or a transform of the delta rule"
        )

    # A NaN in an unused token would reach its own gradient through any arithmetic on it.
    used = slice(bounds[0], bounds[-1])
    q, k, v = (x[:, used] for x in (q, k, v))
    q, k = (x.float().repeat_interleave(heads // key_heads, 2)[..., None] for x in (q, k))
    if normalise:
        q, k = (x * (x.square().sum(-2, keepdim=True) + 1e-6).rsqrt() for x in (q, k))
    q = q * (dim**-0.5 if scale is None else scale)
    ones = k.new_ones(v.shape[:3])
    decay = ones if g is None else g[:, used].float().exp()
    decay = decay[..., None] if decay.ndim == 4 else decay[..., None, None]
    beta = ones if beta is None else beta[:, used].float()
    beta = beta[..., None, :] if beta.ndim == 4 else beta[..., None, None]
    steps = zip(*(x.unbind(1) for x in (q, k, v.float()[..., None, :], decay, beta)), strict=True)

    if first_state is None:
        first_state = k.new_zeros(batch * (len(bounds) - 1), heads, dim, v_dim)
    elif v_first:
        first_state = first_state.mT
    outs, last_states = [k.new_zeros(batch, bounds[0], heads, v_dim)], []
    for state, begin, end in zip(first_state.split(batch), bounds[:-1], bounds[1:], strict=True):
        for query, key, value, kept, rate in itertools.islice(steps, end - begin):
            state = kept * state
            state = state + key * (rate * (value - (key * state).sum(-2, keepdim=True)))
            outs.append((query * state).sum(-2)[:, None])
        last_states.append(state.mT if v_first else state)
    outs.append(k.new_zeros(batch, tokens - bounds[-1], heads, v_dim))
    return torch.cat(outs, 1).to(v.dtype), torch.cat(last_states)
