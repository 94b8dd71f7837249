import re
from pathlib import Path

import matplotlib.image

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


def test_t5_buckets_match_the_pretrained_layer():
    lines, calls = run_example("t5_buckets.py", ROOT / "LICENSE")
    assert [float(line.split()[-1]) < 2e-5 for line in lines] == [True, True] and calls == 2


def test_a_head_is_drawn(tmp_path):
    model, picture = "sentence-transformers/all-MiniLM-L6-v2", tmp_path / "head.png"
    _, calls = run_example("draw_weights.py", "A cat sat.", "--model", model, "--out", picture)
    red, _, blue, _ = matplotlib.image.imread(picture).T
    assert calls == 6 * 2 and (blue - red > 0.2).any()
