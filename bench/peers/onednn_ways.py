"""oneDNN's fused attention pattern, through its graph interface."""

from dataclasses import replace
from functools import partial

import numpy as np

from cases import (
    Attempt,
    Case,
    Tensors,
    Ways,
    additive_mask,
    from_head_major,
    group_choices,
    head_major,
    to_float,
    to_type,
)
from native import Library

library = Library("onednn")
version = library.version


def ways(case: Case, tensors: Tensors, threads: int) -> Ways:
    # A causal mask built from indices in the graph is many times slower on the CPU than chunks.
    if case.direction != "forward" or case.masking not in ("none", "additive"):
        return {}
    return {
        f"{groups} KV heads": partial(attempt, case, tensors, threads, groups)
        for groups in group_choices(case)
    }


def attempt(case: Case, tensors: Tensors, threads: int, groups: str) -> Attempt:
    q, k, v = head_major(case, tensors, groups)
    floats = {"q": q, "k": k, "v": v, "out": np.zeros((*q.shape[:3], case.v_dim), np.float32)}
    arrays = {name: to_type(array, case.type) for name, array in floats.items()}
    if case.chunk:
        arrays["additive_mask"] = additive_mask(case, groups)
    shaped = replace(case, heads=q.shape[1], queries=q.shape[2], kv_heads=k.shape[1])
    precision = "bf16" if case.precision == "reduced" else "tensor"
    run = library.prepare(shaped, threads, arrays, precision)
    return Attempt(run, lambda _: [from_head_major(case, to_float(arrays["out"]))])
