"""Says what to install when an adapter's framework is missing or too old."""

import importlib
import re

OLDEST = {
    "torch": (2, 10),
    "transformers": (5, 4),
    "jax": (0, 10),
    "flax": (0, 12, 6),
    "keras": (3, 15),
}


def require(*packages: str) -> None:
    for package in packages:
        oldest = ".".join(map(str, OLDEST[package]))
        install = f'pip install "{package}>={oldest}"'
        advice = f"flashway: this needs {package} {oldest} or later. Run: {install}"
        try:
            version = importlib.import_module(package).__version__
        except ModuleNotFoundError as error:
            if error.name != package:
                raise
            raise ModuleNotFoundError(advice, name=package) from None
        if tuple(map(int, re.findall(r"\d+", version)[:3])) < OLDEST[package]:
            raise ImportError(f"{advice} (you have {version})", name=package)
