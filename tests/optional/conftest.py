import json
import os
import subprocess
from pathlib import Path

import numpy as np
import pytest

os.environ["KERAS_BACKEND"] = "jax"


@pytest.fixture(scope="session")
def root():
    return Path(__file__).parents[2]


@pytest.fixture(params=["reference", "kernels"])
def flashway(request, root):
    """Runs bridge.cc. JSON has no infinities, so an lse of -inf comes back as NaN."""

    def encode(array):
        return {"shape": array.shape, "data": array.ravel().tolist()}

    def call(q, k, v, **problem):
        batch, queries, heads, _ = q.shape
        problem.setdefault("d_out", np.zeros((batch, queries, heads, v.shape[3])))
        problem.setdefault("d_lse", np.zeros((batch, heads, queries)))
        problem |= {"q": q, "k": k, "v": v, "engine": request.param}
        text = subprocess.check_output(
            root / "build/release/bin/bridge", input=json.dumps(problem, default=encode), text=True
        )
        return {
            name: np.array(tensor["data"], float).reshape(tensor["shape"])
            for name, tensor in json.loads(text).items()
        }

    call.engine = request.param
    return call
