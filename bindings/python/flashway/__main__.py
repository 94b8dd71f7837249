"""Runs an unedited program, and turns on PyTorch's or Keras's switch when it imports either."""

import argparse
import atexit
import copy
import importlib
import runpy
import sys
import warnings
from pathlib import Path
from types import ModuleType
from typing import Any

from ._core.stats import profile


class _SwitchOnAtImport:
    """Watches the adapters too, as one that the program imports first loads its framework early."""

    def find_spec(self, name: str, *where: Any) -> Any:
        if name.removeprefix("flashway.") not in ("torch", "keras"):
            return None
        specs = (finder.find_spec(name, *where) for finder in sys.meta_path if finder is not self)
        spec: Any = next(filter(None, specs), None)
        if spec is None or spec.loader is None:
            return spec
        loader, spec.loader = spec.loader, copy.copy(spec.loader)

        def exec_module(module: ModuleType) -> None:
            loader.exec_module(module)
            try:
                if name.startswith("flashway."):
                    module.activate()
                else:
                    importlib.import_module(f"flashway.{name}")
            except (ImportError, NotImplementedError) as error:
                warnings.warn(f"The switch stays off. {error}", stacklevel=2)

        spec.loader.exec_module = exec_module
        return spec


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m flashway", description=__doc__)
    parser.add_argument("--profile", action="store_true", help="print a profile to stderr at exit")
    parser.add_argument("-m", action="store_true", help="the program is a module")
    parser.add_argument("command", nargs=argparse.REMAINDER, help="the program and its arguments")
    options = parser.parse_args()
    if not options.command:
        parser.error("expected a script, or -m and a module")
    sys.argv, script = options.command, Path(options.command[0]).absolute()
    if not options.m and not script.is_file():
        parser.error(f"{script} is not a file")
    if options.profile:  # Python runs these last, in reverse order, after the program's threads.
        report = profile()
        atexit.register(print, report, file=sys.stderr)
        atexit.register(report.__enter__().__exit__)
    sys.meta_path.insert(0, _SwitchOnAtImport())
    program = sys.modules["__main__"] = ModuleType("__main__")
    try:
        if options.m:  # This is what `python -m` calls.
            module, sys.argv[0] = sys.argv[0], "-m"
            runpy._run_module_as_main(module)  # type: ignore[attr-defined]
        else:  # runpy.run_path cannot give both a relative argv[0] and an absolute __file__.
            if not getattr(sys.flags, "safe_path", sys.flags.isolated):
                sys.path[0] = str(script.resolve().parent)
            program.__file__ = str(script)
            exec(compile(script.read_bytes(), script, "exec"), vars(program))
    except BaseException as error:  # The traceback is to begin below this frame.
        show, frames = sys.excepthook, error.__traceback__.tb_next  # type: ignore[union-attr]
        sys.excepthook = lambda kind, value, _: show(kind, value.with_traceback(frames), frames)
        raise


if __name__ == "__main__":
    main()
