"""KerasHub needs an older Keras than the other tests have, so its cases run in other processes."""

import os
from pathlib import Path

import pytest

from problems import run_python

HERE = Path(__file__).parent
OVERLAY = HERE.parents[1] / ".deps" / "keras-hub"  # ./run test-python installs it.


def run_with_keras_hub(backend, *arguments):
    assert OVERLAY.is_dir(), "run these tests with ./run test-python"
    environment = os.environ | {
        "KERAS_BACKEND": backend,
        "PYTHONPATH": os.pathsep.join([str(OVERLAY), *filter(None, [os.getenv("PYTHONPATH")])]),
        "JAX_DISABLE_MOST_OPTIMIZATIONS": "1",  # Compiling takes most of the time.
        "JAX_NUM_CPU_DEVICES": "1",
    }
    return run_python(*arguments, env=environment)


@pytest.mark.parametrize("backend", ["jax", "torch"])
def test_models(backend):
    run_with_keras_hub(
        backend, "-m", "pytest", "-p", "no:cacheprovider", HERE / "keras_hub_cases.py"
    )


def test_keras_hub_may_be_imported_after_the_switch():
    code = """
import numpy as np, flashway as fw, flashway.keras
fw.keras.activate()
import keras_hub
model = keras_hub.models.GemmaBackbone(9, 1, 2, 1, 8, 8, 4)
inputs = {"token_ids": np.ones((1, 5), "int32"), "padding_mask": np.ones((1, 5), "int32")}
for _ in range(2):
    model.predict(inputs, verbose=0)
    print(fw.stats().calls, fw.stats().fallbacks)
    fw.keras.deactivate()
"""
    assert run_with_keras_hub("jax", "-c", code).splitlines() == ["1 {}", "1 {}"]
