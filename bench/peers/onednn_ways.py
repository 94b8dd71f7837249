"""oneDNN's fused attention pattern, through its graph interface."""

from dataclasses import replace
from functools import partial

import numpy as np

from cases import (
    Attempt,
    Case,
    Tensors,
    Ways,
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
    if case.direction != "forward":
        return {}
    maskings = {"none": ["no"], "causal": ["implicit", "additive"]}.get(case.mask, ["additive"])
    return {
        f"{groups} KV heads, {masking} mask": partial(
            attempt, case, tensors, threads, groups, masking
        )
        for groups in group_choices(case)
        for masking in maskings
    }


def attempt(case: Case, tensors: Tensors, threads: int, groups: str, masking: str) -> Attempt:
    q, k, v = head_major(case, tensors, groups)
    floats = {"q": q, "k": k, "v": v, "out": np.zeros((*q.shape[:3], case.v_dim), np.float32)}
    if masking == "additive":
        floats["additive_mask"] = case.additive_mask()
    arrays = {name: to_type(array, case.type) for name, array in floats.items()}
    shaped = replace(case, heads=q.shape[1], queries=q.shape[2], kv_heads=k.shape[1])
    run = library.prepare(shaped, threads, masking == "implicit", arrays)
    return Attempt(run, lambda _: [from_head_major(case, to_float(arrays["out"]))])
