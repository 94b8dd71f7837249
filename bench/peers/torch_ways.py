"""PyTorch's scaled_dot_product_attention."""

from functools import partial
from typing import Any

import torch

from cases import (
    Array,
    Attempt,
    Case,
    Tensors,
    Ways,
    additive_mask,
    from_head_major,
    group_choices,
    head_major,
    swap_layout,
)


def version() -> str:
    return str(torch.__version__).split("+")[0]


def ways(case: Case, tensors: Tensors, threads: int) -> Ways:
    if case.masking is None:
        return {}
    torch.set_num_threads(threads)
    torch.set_float32_matmul_precision("medium" if case.precision == "reduced" else "highest")
    choices = [groups for groups in group_choices(case) if groups != "repeated"]
    # The kernels read shared heads in place, but backward has only one task for each KV head.
    if case.direction == "backward" and case.group > 1 and case.batch * case.kv_heads < threads:
        choices.append("repeated")
    return {f"{groups} KV heads": partial(attempt, case, tensors, groups) for groups in choices}


def attempt(
    case: Case,
    tensors: Tensors,
    groups: str,
    function: Any = torch.nn.functional.scaled_dot_product_attention,
) -> Attempt:
    dtype = torch.float32 if case.type == "f32" else torch.bfloat16

    def convert(array: Array) -> Any:
        # The flash kernel needs equal head sizes, and padding V is far faster than losing it.
        padding = (0, case.dim - array.shape[-1])
        return torch.nn.functional.pad(torch.from_numpy(array).to(dtype), padding).contiguous()

    inputs = [convert(array) for array in head_major(case, tensors, groups)]
    mask = torch.from_numpy(additive_mask(case, groups)).view(dtype) if case.chunk else None
    attend = partial(
        function,
        *inputs,
        attn_mask=mask,
        is_causal=case.masking == "flag",
        enable_gqa=groups == "shared" and case.group > 1,
    )
    if case.direction == "forward":
        return Attempt(attend, lambda out: [from_head_major(case, out.float().numpy())])

    for tensor in inputs:
        tensor.requires_grad_()
    # The backward kernel reads dO token-major, and would copy any other layout.
    d_out = swap_layout(tensors.d_out).reshape(*inputs[0].shape[:3], case.v_dim)
    d_out = convert(swap_layout(d_out)).transpose(1, 2)
    differentiate = partial(torch.autograd.grad, attend(), inputs, d_out, retain_graph=True)

    def results(gradients: Any) -> list[Array]:
        d_q, d_k, d_v = (d.float().numpy() for d in gradients)
        d_q = d_q.reshape(case.batch, case.heads, case.queries, case.dim)
        d_k, d_v = (
            d.reshape(case.batch, case.kv_heads, -1, *d.shape[2:]).sum(2) for d in (d_k, d_v)
        )
        return [d.swapaxes(1, 2) for d in (d_q, d_k, d_v[..., : case.v_dim])]

    return Attempt(differentiate, results)
