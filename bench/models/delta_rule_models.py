"""The gated delta rule against transformers' fallback, alone and in layers like Qwen3.5-0.8B's."""

import copy
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import transformers
from transformers.models.kimi_linear import modeling_kimi_linear as kimi
from transformers.models.qwen3_5 import modeling_qwen3_5 as qwen

import flashway.transformers  # noqa: F401
from contests import Contest
from flashway import fla
from torch_models import TYPES, contest_of

TOKENS, HEADS, DIM = 2048, 16, 128


def _operator(
    functions: list[Callable[..., Any]],
    element_type: str,
    tokens: int = TOKENS,
    gates: tuple[int, ...] = (),
    train: bool = False,
) -> Contest:
    torch.manual_seed(0)
    dtype = TYPES[element_type]
    q, k, v, d_out = (torch.randn(1, tokens, HEADS, DIM).add_(0.5).to(dtype) for _ in range(4))
    g = -0.1 * torch.rand(1, tokens, HEADS, *gates)
    beta = torch.rand(1, tokens, HEADS).to(dtype)
    state = torch.randn(1, HEADS, DIM, DIM)
    leaves = [x.requires_grad_(train) for x in (q, k, v, g, beta)]
    options = {"initial_state": state, "output_final_state": True, "use_qk_l2norm_in_kernel": True}
    repeats = 100 if tokens == 1 else 1

    def step(function: Callable[..., Any]) -> Any:
        for _ in range(repeats):
            out = function(q, k, v, g=g, beta=beta, **options)[0]
        return (torch.autograd.grad(out, leaves, d_out)[1] if train else out)[:, -16:]

    return contest_of(step, functions, repeats, train)


delta_forward = partial(_operator, [qwen.torch_chunk_gated_delta_rule, fla.chunk_gated_delta_rule])
delta_train = partial(delta_forward, train=True)
delta_decode = partial(
    _operator,
    [qwen.torch_recurrent_gated_delta_rule, fla.fused_recurrent_gated_delta_rule],
    tokens=1,
)
kda_forward = partial(_operator, [kimi.chunk_kimi_delta_attention, fla.chunk_kda], gates=(DIM,))


def _hybrids(element_type: str) -> tuple[list[Any], torch.Tensor]:
    """Three layers of the delta rule and one of attention, with random weights and no head."""
    config = transformers.Qwen3_5TextConfig(
        vocab_size=1000,
        hidden_size=1024,
        intermediate_size=3584,
        num_hidden_layers=4,
        num_attention_heads=8,
        num_key_value_heads=2,
        head_dim=256,
        linear_num_key_heads=HEADS,
        linear_num_value_heads=HEADS,
        linear_key_head_dim=DIM,
        linear_value_head_dim=DIM,
    )
    models = []
    for name in ("sdpa", "fw"):
        torch.manual_seed(0)
        options = {"dtype": TYPES[element_type], "attn_implementation": name}
        models.append(transformers.AutoModel.from_config(copy.deepcopy(config), **options).eval())
    return models, torch.randint(config.vocab_size, (1, TOKENS))


def hybrid_prefill(element_type: str) -> Contest:
    models, ids = _hybrids(element_type)
    return contest_of(lambda model: model(ids).last_hidden_state[:, -16:], models)


def hybrid_decode(element_type: str) -> Contest:
    """Both sides take as many turns, so their caches grow alike."""
    steps, (models, ids) = 8, _hybrids(element_type)
    with torch.inference_mode():
        filled = models[1](ids).past_key_values

    def step(side: Any) -> Any:
        model, cache = side
        return torch.cat([model(ids[:, [n]], past_key_values=cache)[0] for n in range(steps)])

    return contest_of(step, list(zip(models, (filled, copy.deepcopy(filled)), strict=True)), steps)


def hybrid_train(element_type: str) -> Contest:
    models, ids = _hybrids(element_type)

    def step(model: Any) -> Any:
        model.train().zero_grad()
        model(ids, use_cache=False).last_hidden_state.sin().sum().backward()
        return model.layers[0].linear_attn.in_proj_b.weight.grad

    return contest_of(step, models, train=True)
