"""Times flashway::cuda and PyTorch's cuDNN attention in turns, on the dense suite in bf16."""

import argparse
import ctypes
import sys
import time
from collections.abc import Callable
from functools import partial
from statistics import median
from typing import Any

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from cases import DENSE, SIZES, Case, random_tensors
from figures import ROOT, Ratio, gain, mean_of, parse_arguments, publish, table

TENSORS = ("q", "k", "v", "out", "d_out", "d_q", "d_k", "d_v", "lse")
CALLS_A_TURN = 30
# The largest difference from float attention, as a share of the tensor's largest value.
TOLERANCE = 2e-2

# A call returns the output, or dQ, dK and dV, as [batch, heads, tokens, dim].
Call = Callable[[], Any]


class GpuCall(ctypes.Structure):
    _fields_ = (
        *((name, ctypes.c_int64) for name in (*SIZES, "causal", "backward", "finite")),
        *((name, ctypes.c_void_p) for name in TENSORS),
    )


def our_call(library: Any, case: Case, given: list[Any], backward: bool, finite: bool) -> Call:
    q, k, v, d_out = given
    out, *gradients = (torch.full_like(x, torch.nan) for x in (d_out, q, k, v))
    lse = torch.empty(case.batch, case.heads, case.queries, device="cuda")
    tensors = (q, k, v, out, d_out, *gradients, lse)
    sizes = (getattr(case, name) for name in SIZES)
    call = GpuCall(*sizes, case.mask == "causal", False, finite, *(x.data_ptr() for x in tensors))
    results = [x.transpose(1, 2) for x in (gradients if backward else [out])]

    def run(_alive: object = tensors) -> Any:
        if error := library.attend(ctypes.byref(call)):
            raise RuntimeError(error.decode())
        return results

    if backward:
        run()
        call.backward = True
    else:
        call.lse = None  # PyTorch also leaves it out where no gradient is needed.
    return run


def torch_call(case: Case, given: list[Any], backward: bool) -> Call:
    *inputs, d_out = (x.detach() for x in given)
    attend = partial(
        torch.nn.functional.scaled_dot_product_attention,
        *(x.requires_grad_(backward) for x in inputs),
        is_causal=case.mask == "causal",
        enable_gqa=case.group > 1,
    )
    if not backward:
        return lambda: [attend()]
    return partial(torch.autograd.grad, attend(), inputs, d_out, retain_graph=True)


def check(name: str, got: Any, want: Any) -> None:
    for a, b in zip(got, want, strict=True):
        error = float((a - b).abs().max() / b.abs().max())
        if not error <= TOLERANCE:
            raise SystemExit(f"{name} differs from float attention by {error:.1e}")


def microseconds_on_gpu(call: Call) -> float:
    """The calls are queued while the GPU spins, so that the host's speed does not count."""
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    torch.cuda._sleep(40_000_000)  # Cycles.
    call()
    start.record()
    for _ in range(CALLS_A_TURN):
        call()
    end.record()
    end.synchronize()
    return float(start.elapsed_time(end)) * 1e3 / CALLS_A_TURN


def microseconds_to_result(call: Call) -> float:
    """The host waits for each call."""
    start = time.perf_counter()
    for _ in range(CALLS_A_TURN):
        call()
        torch.cuda.synchronize()
    return (time.perf_counter() - start) * 1e6 / CALLS_A_TURN


def contestants(library: Any, case: Case, backward: bool) -> dict[str, Call]:
    """Those that give the right result. PyTorch gets both layouts, and may refuse a shape."""
    arrays = vars(random_tensors(case)).values()
    given = [torch.from_numpy(x).to("cuda", torch.bfloat16) for x in arrays]
    by_tokens = [x.transpose(1, 2) for x in given]
    with sdpa_kernel(SDPBackend.MATH):
        want = torch_call(case, [x.float() for x in by_tokens], backward)()
    calls = {
        "finite": our_call(library, case, given, backward, finite=True),
        "any": our_call(library, case, given, backward, finite=False),
    }
    for name, call in calls.items():
        check(f"{case.name} under Values::{name}", call(), want)
    for name, tensors in ("bshd", by_tokens), ("bhsd", [x.contiguous() for x in by_tokens]):
        try:
            call = torch_call(case, tensors, backward)
            check(f"PyTorch's {case.name}", call(), want)
            calls[name] = call
        except RuntimeError as refusal:
            print(f"PyTorch refuses {case.name}: {refusal}", file=sys.stderr)
    return calls


def measure(calls: dict[str, Call], timer: Callable[[Call], float], rounds: int) -> list[Ratio]:
    """The gains of Values::finite and Values::any over PyTorch's faster layout."""
    turns: dict[str, list[float]] = {name: [] for name in calls}
    for _ in range(rounds):
        for name, call in calls.items():
            turns[name].append(timer(call))
    print(*(f"{name} {median(x):.1f} µs" for name, x in turns.items()), sep=", ", file=sys.stderr)
    ours = [turns.pop("finite"), turns.pop("any")]
    return [gain(min(turns.values(), key=median), x) for x in ours] if turns else []


def main() -> None:
    parser = argparse.ArgumentParser(prog="./run bench-cuda", description=__doc__)
    parser.add_argument("--rounds", type=int, default=9, help="turns that each side gets")
    parser.add_argument("--wait", action="store_true", help="time to each result, on the host")
    arguments = parse_arguments(parser)
    # PyTorch has loaded its cuDNN by now, so both sides run on that one.
    cudnn = torch.backends.cudnn.version()
    library = ctypes.CDLL(str(ROOT / "build/cuda/bench/libgpu_peer.so"))
    library.attend.restype = ctypes.c_char_p
    timer = microseconds_to_result if arguments.wait else microseconds_on_gpu

    columns: list[dict[str, Ratio]] = [{} for _ in range(4)]
    with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
        for case in DENSE:
            for backward in False, True:
                calls = contestants(library, case, backward)
                print(case.name, "backward" if backward else "forward", end=": ", file=sys.stderr)
                for number, ratio in enumerate(measure(calls, timer, arguments.rounds)):
                    columns[2 * number + backward][case.name] = ratio
    rows: list[list[str | Ratio]] = [
        [case.name, *(column.get(case.name, "") for column in columns)] for case in DENSE
    ]
    rows.append(["**Dense suite**", *(mean_of([*column.values()]) for column in columns)])
    text = table(
        f"PyTorch {torch.__version__.split('+')[0]}'s time over flashway's, in bf16, both on cuDNN"
        f" {cudnn // 10000}.{cudnn // 100 % 100}. One {arguments.publish or 'GPU'};"
        f" {arguments.rounds} rounds. Where PyTorch refuses, a cell is empty and not in the mean.",
        ["Shape", "Forward, `finite`", "Backward, `finite`", "Forward, `any`", "Backward, `any`"],
        rows,
    )
    print(text)
    if arguments.publish:
        publish("gpu", text, "docs/cuda.md")


if __name__ == "__main__":
    main()
