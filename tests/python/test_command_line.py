"""`python -m flashway` is `python`, with the switches on."""

import os
import subprocess
import sys

import pytest

SURROUNDINGS = """
import atexit, sys
print(sys.argv, sys.path, __name__, __file__, __package__, __spec__ and __spec__.name)
print([x for x in ("torch", "keras", "jax", "transformers") if x in sys.modules])
atexit.register(lambda: print(vars(sys.modules["__main__"]) is globals()))
"""
ENDINGS = {
    "return": "",
    "status": "sys.exit(3)",
    "message": "sys.exit('no input')",
    "exception": "def fail():\n    raise KeyError(5)\nfail()",
    "own hook": "sys.excepthook = lambda *x: print(x[2].tb_frame.f_code.co_name)\n1 / 0",
    "interrupt": "raise KeyboardInterrupt",
    "syntax": "1 +",
}
ATTEND = """
import torch
x = torch.ones(1, 2, 9, 8)
torch.nn.functional.scaled_dot_product_attention(x, x, x)
"""


@pytest.fixture
def python(tmp_path):
    """Writes tools/program.py, and runs Python with these arguments in the folder above."""
    (tmp_path / "tools").mkdir()
    (tmp_path / "tools/__init__.py").write_text("import sys; print(sys.argv)")

    def run(source, *arguments, **environment):
        (tmp_path / "tools/program.py").write_text(source)
        command, env = [sys.executable, *arguments], os.environ | environment
        done = subprocess.run(command, cwd=tmp_path, env=env, capture_output=True, text=True)
        return done.returncode, done.stdout, done.stderr

    return run


@pytest.fixture
def profiled(python):
    """What a program prints, and what it and its profile write to stderr."""

    def run(source, **environment):
        command = ("-m", "flashway", "--profile", "tools/program.py")
        status, out, errors = python(source, *command, **environment)
        assert status == 0, errors
        return out, errors

    return run


@pytest.mark.parametrize("ending", ENDINGS)
@pytest.mark.parametrize("program", [["tools/program.py"], ["-m", "tools.program"]], ids=str)
def test_a_program_sees_no_difference(python, program, ending):
    source, command = SURROUNDINGS + ENDINGS[ending], [*program, "--", "--profile", "-m", "a b"]
    status, out, errors = python(source, *command)
    assert (status == 0) == (ending == "return") and ("[]" in out) == (ending != "syntax")
    got = python(source, "-m", "flashway", "--profile", *command)
    assert got[:2] == (status, out)
    assert got[2].startswith(errors + "flashway: 0 calls took")


def test_without_the_flag_nothing_is_printed(python):
    assert python("", "-m", "flashway", "tools/program.py", "--profile", "-h") == (0, "", "")


@pytest.mark.skipif(sys.version_info < (3, 11), reason="Python 3.11 added -P")
def test_a_safe_path_stays_safe(python):
    want = python(SURROUNDINGS, "-P", "tools/program.py")
    assert python(SURROUNDINGS, "-P", "-m", "flashway", "tools/program.py") == want


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "expected a script"),
        (["-m"], "expected a script"),
        (["absent.py"], "absent.py is not a file"),
        (["-m", "absent"], "No module named absent"),
        (["--fast", "tools/program.py"], "--fast"),
    ],
)
def test_a_bad_command_is_refused(python, arguments, message):
    status, _, errors = python("", "-m", "flashway", *arguments)
    assert status != 0 and message in errors and "Traceback" not in errors


@pytest.mark.parametrize(
    "first", ["import importlib.util; importlib.util.find_spec('torch')", "import flashway.torch"]
)
def test_pytorchs_switch_comes_on(profiled, first):
    out, errors = profiled(first + ATTEND + "import sys; print({'keras', 'jax'} & {*sys.modules})")
    assert out == "set()\n" and errors.startswith("flashway: 1 calls took")


def test_keras_switch_comes_on(profiled):
    source = """
import sys, keras
x = keras.ops.ones((1, 9, 2, 8))
print(float(keras.ops.dot_product_attention(x, x, x).sum()), "torch" in sys.modules)
"""
    out, errors = profiled(source, KERAS_BACKEND="jax")
    assert out == "144.0 False\n" and errors.startswith("flashway: 1 calls took")


def test_a_framework_that_is_too_old_runs_without_its_switch(profiled, tmp_path):
    (tmp_path / "tools/torch.py").write_text("__version__ = '1.13.0'")
    out, errors = profiled("import torch; print(torch.__version__)")
    assert out == "1.13.0\n" and "The switch stays off" in errors and "you have 1.13.0" in errors


def test_keras_on_another_back_end_runs_without_its_switch(profiled):
    out, errors = profiled("import keras; print(keras.backend.backend())", KERAS_BACKEND="numpy")
    assert out == "numpy\n" and "The switch stays off. flashway: Keras runs on numpy" in errors


def test_a_forked_child_has_the_switch_and_a_spawned_one_has_not(profiled):
    source = f"""
import multiprocessing, flashway, torch

def count():
    exec({ATTEND!r})
    print(flashway.stats().calls, flush=True)

if __name__ == "__main__":
    for method in ("fork", "spawn"):
        child = multiprocessing.get_context(method).Process(target=count)
        child.start()
        child.join()
"""
    out, errors = profiled(source)
    assert out == "1\n0\n" and errors.count("flashway: 0 calls took") == 1
