"""PyTorch's compiled FlexAttention, which has only a forward pass on the CPU."""

from functools import partial
from typing import Any

import torch
import torch._inductor.config
from torch.nn.attention.flex_attention import create_block_mask, flex_attention

from cases import (
    BLOCK,
    GRID,
    NEIGHBOURS,
    REACH,
    WINDOW,
    Attempt,
    Case,
    Tensors,
    Ways,
    from_head_major,
    head_major,
)

# A pool of compilers would outlive this process's turns. Each case compiles for its own shapes.
torch._inductor.config.compile_threads = 1
torch._dynamo.config.recompile_limit = 256
compiled = torch.compile(flex_attention, dynamic=False, fullgraph=True)


def version() -> str:
    return str(torch.__version__).split("+")[0]


def ways(case: Case, tensors: Tensors, threads: int) -> Ways:
    # Compiling takes long, and without a mask it has no tiles to skip.
    if case.direction != "forward" or (case.mask == "none" and not case.pattern):
        return {}
    torch.set_num_threads(threads)
    if case.pattern == "weights":
        return {"compiled, with queries and keys swapped": partial(key_weights, case, tensors)}
    blocks = {"blocks": [BLOCK], "lists": [BLOCK], "grid": [64, 128], "stored": [64, 128]}
    return {
        f"compiled, blocks of {size}": partial(attempt, case, tensors, size)
        for size in blocks.get(case.pattern, [128])
    }


def near(query: Any, key: Any) -> Any:
    half = NEIGHBOURS // 2
    return (query.clamp(half, GRID - 1 - half) - key).abs() <= half


def block_mask(case: Case, size: int) -> Any:
    documents = torch.from_numpy(case.segment_ids())
    # With a list for each token, its heads are the queries of one block.
    rows = case.group if case.pattern == "lists" else size
    shown = torch.from_numpy(case.visible()[:: case.query_block, ::BLOCK].copy())
    visible = {
        "causal": lambda _b, _h, q, k: k <= q,
        "window": lambda _b, _h, q, k: (k <= q) & (q - k < WINDOW),
        "packed": lambda _b, _h, q, k: (k <= q) & (documents[q] == documents[k]),
        "blocks": lambda _b, _h, q, k: shown[q // rows, k // BLOCK],
        "grid": lambda _b, _h, q, k: near(q // GRID, k // GRID) & near(q % GRID, k % GRID),
    }
    visible |= {"lists": visible["blocks"], "stored": visible["grid"]}
    rule = visible.get(case.pattern or case.mask)
    queries = case.queries * (case.group if case.pattern == "lists" else 1)
    return rule and create_block_mask(rule, None, None, queries, case.keys, "cpu", (rows, size))


def score_mod(case: Case) -> Any:
    table = torch.from_numpy(case.table())
    return {
        "relative": lambda x, _b, h, q, k: x + table[h, (k - q + REACH).clamp(0, 2 * REACH)],
        "score": lambda x, _b, _h, q, k: 0.9 * x + 0.001 * (k - q),
    }.get(case.pattern)


def operands(case: Case, tensors: Tensors) -> list[torch.Tensor]:
    dtype = torch.float32 if case.type == "f32" else torch.bfloat16
    return [torch.from_numpy(array).to(dtype) for array in head_major(case, tensors, "shared")]


def attempt(case: Case, tensors: Tensors, size: int) -> Attempt:
    q, k, v = operands(case, tensors)
    attend = partial(compiled, score_mod=score_mod(case), block_mask=block_mask(case, size))
    if case.pattern == "lists":
        rows = q.transpose(1, 2).reshape(1, 1, -1, case.dim)
        shape = tensors.d_out.shape
        return Attempt(
            partial(attend, rows, k, v), lambda out: [out.float().numpy().reshape(shape)]
        )
    return Attempt(
        partial(attend, q, k, v, enable_gqa=case.group > 1),
        lambda out: [from_head_major(case, out.float().numpy())],
    )


def key_weights(case: Case, tensors: Tensors) -> Attempt:
    """A key's weights sum to the denominator of a softmax over the queries, of logit - lse.

    On the CPU it returns no lse, so one more query with the logit 0 measures that denominator: it
    alone has the value 1.
    """
    q, k, _ = operands(case, tensors)
    lse = (q.float() @ k.float().mT / case.dim**0.5).logsumexp(-1)
    shifts = torch.nn.functional.pad(lse, (0, 1))
    q = torch.nn.functional.pad(q, (0, 0, 0, 1))
    marks = q.new_zeros(*q.shape[:3], 16)
    marks[:, :, -1] = 1
    attend = partial(compiled, k, q, marks, lambda x, b, h, _key, query: x - shifts[b, h, query])
    return Attempt(attend, lambda out: [(1 / out[..., 0].float() - 1).numpy()])
