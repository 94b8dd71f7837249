import contextlib
import os
import sys

import pytest

import flashway as fw

os.environ.setdefault("KERAS_BACKEND", "jax")
os.environ.setdefault("JAX_DISABLE_MOST_OPTIMIZATIONS", "1")  # Most of the time goes to compiling.
os.environ.setdefault("JAX_NUM_CPU_DEVICES", "4")  # For the meshes.


@pytest.fixture(autouse=True)
def _without_amx(monkeypatch):
    """On a CPU with AMX the switch would hand calls back, which the tests expect to see run."""
    if private := sys.modules.get("flashway.torch._private"):
        monkeypatch.setattr(private, "has_amx", False)


@pytest.fixture
def kernel_calls():
    """`with kernel_calls(n)` fails unless n calls reach the kernels, and none is handed back."""

    @contextlib.contextmanager
    def expect(count=None):
        before = fw.stats()
        yield
        after = fw.stats()
        assert after.fallbacks == before.fallbacks
        assert after.calls > before.calls if count is None else after.calls == before.calls + count

    return expect
