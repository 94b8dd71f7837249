"""OpenVINO's ScaledDotProductAttention."""

from functools import partial

import openvino
from openvino import opset13 as ops

from cases import (
    Attempt,
    Case,
    Tensors,
    Ways,
    from_head_major,
    head_major,
    to_float,
    to_type,
)


def version() -> str:
    return str(openvino.__version__).split("-")[0]


def ways(case: Case, tensors: Tensors, threads: int) -> Ways:
    if case.direction != "forward":
        return {}
    way = partial(attempt, case, tensors, threads)
    if case.mask == "none":
        return {"no mask": partial(way, "none")}
    found: Ways = {"additive mask": partial(way, "additive")}
    if case.mask == "causal":
        found["causal flag"] = partial(way, "flag")
    return found


def attempt(case: Case, tensors: Tensors, threads: int, masking: str) -> Attempt:
    floats = list(head_major(case, tensors, "folded" if case.mask == "none" else "repeated"))
    if masking == "additive":
        floats.append(case.additive_mask())
    arrays = [to_type(array, case.type) for array in floats]
    element = getattr(openvino.Type, case.type)
    parameters = [ops.parameter(list(array.shape), element) for array in arrays]
    node = ops.scaled_dot_product_attention(*parameters, causal=masking == "flag")
    settings = {
        "INFERENCE_NUM_THREADS": threads,
        "INFERENCE_PRECISION_HINT": case.type,
        "PERFORMANCE_HINT": "LATENCY",
    }
    model = openvino.Core().compile_model(openvino.Model([node], parameters), "CPU", settings)
    request = model.create_infer_request()
    for number, array in enumerate(arrays):
        request.set_input_tensor(number, openvino.Tensor(array, array.shape, element))
    return Attempt(
        lambda _alive=arrays: request.infer(share_outputs=True),  # type: ignore[misc]
        lambda _: [from_head_major(case, to_float(request.get_output_tensor().data))],
    )
