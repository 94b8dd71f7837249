import re
from pathlib import Path

from problems import run_python

ROOT = Path(__file__).parents[2]


def run_example(name, *arguments):
    *lines, count = run_python(ROOT / "examples" / "python" / name, *arguments).splitlines()
    return lines, int(count.split()[0])


def test_keras_generates():
    (rows,), calls = run_example("keras_generate.py")
    assert rows == str([[(first + n) % 9 + 1 for n in range(12)] for first in (6, 1)])
    assert calls == 11


def test_nnx_trains_on_packed_text():
    lines, calls = run_example("nnx_packed.py", ROOT / "LICENSE", "--steps", 60)
    losses = [float(line.split()[-1]) for line in lines]
    assert losses[0] > 5 and losses[-1] < 2.7  # The letters' frequencies alone give 3.1.
    assert calls == 60 * 2 * 2


def test_wide_heads():
    lines, calls = run_example("wide_heads.py")
    found = [re.findall(r"(\d+)\) and error (.*)", line)[0] for line in lines]
    assert [dim for dim, _ in found] == ["192", "192", "128"] and calls == 2
    assert all(float(error) < 1e-5 for _, error in found)
