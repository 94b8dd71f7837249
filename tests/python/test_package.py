"""The wheel as a whole."""

import ast
import graphlib
import importlib.metadata
import platform
import re
import subprocess
from pathlib import Path

import pytest

import flashway as fw
from flashway._core.requirements import OLDEST
from problems import run_python

ROOT = Path(__file__).parents[2]
ADAPTERS = {
    "torch": "torch",
    "flash_attn": "torch",
    "fla": "torch",
    "transformers": "transformers",
    "jax": "jax",
    "flax": "flax",
    "keras": "keras",
}


@pytest.mark.parametrize("program", sorted(ROOT.glob("tests/released/*.py")), ids=lambda x: x.name)
def test_a_released_program_runs_unchanged(program, tmp_path):
    assert "hold" in run_python(program, cwd=tmp_path)


@pytest.mark.parametrize(
    "page", ["README.md", "docs/python.md", "docs/delta-rule.md", "docs/sparse.md"]
)
def test_the_python_in_the_docs_runs(page, tmp_path):
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)
    run_python(
        "-c",
        "\n".join([*blocks, "import flashway", "assert flashway.stats().calls > 0"]),
        cwd=tmp_path,
    )


def test_no_import_cycle():
    package = Path(fw.__file__).parent
    files = {
        ".".join(x.relative_to(package).with_suffix("").parts): x for x in package.rglob("*.py")
    }

    def imports(name):
        """Importing from another package also runs that package's __init__."""
        folder = name.split(".")[:-1]
        for node in ast.walk(ast.parse(files[name].read_text())):
            if isinstance(node, ast.ImportFrom) and node.level > 0:
                base = folder[: len(folder) + 1 - node.level]
                base += node.module.split(".") if node.module else []
                yield from (".".join(base + more) for more in ([], *([x.name] for x in node.names)))
                if base and base[:1] != folder:
                    yield f"{base[0]}.__init__"

    graph = {name: set(imports(name)) & files.keys() for name in files}
    assert "_core.masks" in graph["_core.serialise"]
    graphlib.TopologicalSorter(graph).prepare()


def test_the_version_and_the_extras():
    assert fw.__version__ == importlib.metadata.version("flashway")
    required = set(importlib.metadata.requires("flashway"))
    oldest = (ROOT / "tests/python/oldest_requirements.txt").read_text()
    for package, version in OLDEST.items():
        floor = ".".join(map(str, version))
        assert f'{package}>={floor}; extra == "{package}"' in required
        assert f"{package}=={floor}" in oldest


def test_the_library_needs_only_the_system_and_exports_only_its_own():
    library = fw._kernels.__file__
    dynamic = subprocess.check_output(["readelf", "--dynamic", library], text=True)
    needed = set(re.findall(r"NEEDED.*\[(\w+(?:\+\+)?)", dynamic))
    assert "libc" in needed and needed <= {
        "libc",
        "libm",
        "libstdc++",
        "libgcc_s",
        "libpthread",
        "ld",
    }
    assert "PATH" not in dynamic
    symbols = subprocess.check_output(
        ["nm", "--dynamic", "--defined-only", "-j", library], text=True
    )
    assert symbols.split() == ["PyInit__kernels"]


@pytest.mark.skipif(platform.machine() != "x86_64", reason="AMX is Intel's")
def test_the_library_holds_the_amx_kernels():
    tdpbf16ps_tmm0_tmm4_tmm6 = bytes.fromhex("c4 e2 4a 5c c4")
    assert tdpbf16ps_tmm0_tmm4_tmm6 in Path(fw._kernels.__file__).read_bytes()


@pytest.mark.parametrize(
    ("module", "frameworks"), [("", []), (".flash_attn", ["torch"]), (".jax", ["jax"])]
)
def test_a_module_imports_only_its_own_framework(module, frameworks):
    code = f"import sys, flashway{module}; print([x for x in {list(ADAPTERS)} if x in sys.modules])"
    assert run_python("-c", code).strip() == str(frameworks)


@pytest.mark.parametrize("adapter", ADAPTERS)
@pytest.mark.parametrize("state", ["None", "types.SimpleNamespace(__version__='0.1.9')"])
def test_an_adapter_says_what_to_install(adapter, state):
    code = f"""
import sys, types
for name in {list(ADAPTERS)}:
    sys.modules[name] = types.SimpleNamespace(__version__="99.0")
sys.modules["{ADAPTERS[adapter]}"] = {state}
try:
    import flashway.{adapter}
except ImportError as error:
    print(error)
"""
    assert f'pip install "{ADAPTERS[adapter]}>=' in run_python("-c", code)
