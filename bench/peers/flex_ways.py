"""PyTorch's compiled FlexAttention, which has only a forward pass on the CPU."""

from functools import partial
from typing import Any

import torch
import torch._inductor.config
from torch.nn.attention.flex_attention import create_block_mask, flex_attention

from cases import WINDOW, Attempt, Case, Tensors, Ways, from_head_major, head_major

# A pool of compilers would outlive this process's turns. Each case compiles for its own shapes.
torch._inductor.config.compile_threads = 1
torch._dynamo.config.recompile_limit = 256
compiled = torch.compile(flex_attention, dynamic=False, fullgraph=True)


def version() -> str:
    return str(torch.__version__).split("+")[0]


def ways(case: Case, tensors: Tensors, threads: int) -> Ways:
    # Compiling takes long, and without a mask it has no tiles to skip.
    if case.direction != "forward" or case.mask == "none":
        return {}
    torch.set_num_threads(threads)
    return {"compiled": partial(attempt, case, tensors)}


def block_mask(case: Case) -> Any:
    documents = torch.from_numpy(case.segment_ids())
    visible = {
        "causal": lambda _b, _h, q, k: k <= q,
        "window": lambda _b, _h, q, k: (k <= q) & (q - k < WINDOW),
        "packed": lambda _b, _h, q, k: (k <= q) & (documents[q] == documents[k]),
    }
    return create_block_mask(visible[case.mask], None, None, case.queries, case.keys, device="cpu")


def attempt(case: Case, tensors: Tensors) -> Attempt:
    dtype = torch.float32 if case.type == "f32" else torch.bfloat16
    q, k, v = (torch.from_numpy(array).to(dtype) for array in head_major(case, tensors, "shared"))
    attend = partial(compiled, q, k, v, block_mask=block_mask(case), enable_gqa=case.group > 1)
    return Attempt(attend, lambda out: [from_head_major(case, out.float().numpy())])
