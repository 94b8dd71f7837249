"""PyTorch's scaled_dot_product_attention."""

from functools import partial
from typing import Any

import torch

from cases import Array, Attempt, Case, Tensors, Ways, from_head_major, group_choices, head_major


def version() -> str:
    return str(torch.__version__)


def ways(case: Case, tensors: Tensors, threads: int) -> Ways:
    torch.set_num_threads(threads)
    # Backward through repeated heads would leave their gradients to be summed.
    choices = group_choices(case) if case.direction == "forward" else ["shared"]
    return {f"{groups} KV heads": partial(attempt, case, tensors, groups) for groups in choices}


def attempt(case: Case, tensors: Tensors, groups: str) -> Attempt:
    dtype = torch.float32 if case.type == "f32" else torch.bfloat16

    def convert(array: Array) -> Any:
        # The flash kernel needs equal head sizes, and padding V is far faster than losing it.
        padding = (0, case.dim - array.shape[-1])
        return torch.nn.functional.pad(torch.from_numpy(array).to(dtype), padding).contiguous()

    inputs = [convert(array) for array in head_major(case, tensors, groups)]
    needs_mask = case.mask in ("packed", "window")
    attend = partial(
        torch.nn.functional.scaled_dot_product_attention,
        *inputs,
        attn_mask=torch.from_numpy(case.additive_mask()).to(dtype) if needs_mask else None,
        is_causal=case.mask == "causal",
        enable_gqa=groups == "shared" and case.group > 1,
    )
    if case.direction == "forward":
        return Attempt(attend, lambda out: [from_head_major(case, out.float().numpy())])

    for tensor in inputs:
        tensor.requires_grad_()
    d_out = convert(tensors.d_out).transpose(1, 2)
    differentiate = partial(torch.autograd.grad, attend(), inputs, d_out, retain_graph=True)

    def results(gradients: Any) -> list[Array]:
        d_q, d_k, d_v = (d.float().transpose(1, 2).numpy() for d in gradients)
        return [d_q, d_k, d_v[..., : case.v_dim]]

    return Attempt(differentiate, results)
