"""The manylinux wheel holds a libstdc++ of its own, beside the one that the frameworks share."""

import pytest

from problems import run_python

# Each of these formats numbers in a C++ stream, and throws and catches a C++ exception.
USES = {
    "flashway": """
import flashway as fw
q = np.ones((2, 4, 2, 8), np.float32)
with pytest.raises(ValueError, match="keys from 0 to 12345; expected a range within 0 to 4"):
    fw.attention(q, q, q, lengths=fw.Lengths.padded(kv=[12345, 1]))
""",
    "torch": """
import torch
with pytest.raises(RuntimeError, match="invalid for input of size 12345"):
    torch.ones(12345).view(2)
""",
    "jax": """
import jaxlib.mlir.ir as ir
with ir.Context(), pytest.raises(ir.MLIRError, match="12345"):
    ir.Module.parse(" " * 12344 + "?")
""",
}


@pytest.mark.parametrize("order", ["flashway torch jax", "torch jax flashway"])
def test_streams_and_exceptions_work_in_either_order(order):
    # With RTLD_GLOBAL, each library's symbols take the place of those in later libraries.
    start = "import os, sys, pytest\nsys.setdlopenflags(os.RTLD_NOW | os.RTLD_GLOBAL)"
    uses = [USES[name] for name in order.split()]
    run_python("-c", "\n".join([start, "import numpy as np", *uses, *uses]))
