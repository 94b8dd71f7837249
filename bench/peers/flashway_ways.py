"""flashway, with automatic block sizes, on [batch, seq, heads, dim] tensors."""

from functools import partial

import numpy as np

from cases import Attempt, Case, Tensors, Ways, to_float, to_type
from native import Library

library = Library("flashway")
version = library.version


def ways(case: Case, tensors: Tensors, threads: int) -> Ways:
    precisions = ("int16", "bf16") if case.precision == "reduced" else (case.precision,)
    return {name: partial(attempt, case, tensors, threads, name) for name in precisions}


def attempt(case: Case, tensors: Tensors, threads: int, precision: str) -> Attempt:
    arrays = {name: to_type(array, case.type) for name, array in vars(tensors).items()}
    results = {"out": "d_out"}
    if case.direction == "backward":
        results |= {"d_q": "q", "d_k": "k", "d_v": "v"}
    for name, like in results.items():
        arrays[name] = to_type(np.zeros(arrays[like].shape, np.float32), case.type)
    if case.mask == "packed":
        arrays["segment_ids"] = case.segment_ids()
    if case.pattern in ("blocks", "lists"):
        arrays["lists"] = case.lists()
    if case.pattern == "relative":
        arrays["table"] = case.table()
    if case.pattern == "weights":
        arrays["weights"] = np.zeros((case.batch, case.heads, case.keys), np.float32)
    run = library.prepare(case, threads, arrays, precision)
    names = ["out"] if case.direction == "forward" else ["d_q", "d_k", "d_v"]
    if case.pattern == "weights":
        names = ["weights"]
    return Attempt(run, lambda _: [to_float(arrays[name]) for name in names])
