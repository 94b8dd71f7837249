"""Prints flashway/_core/codes.py as a C++ header. It is run with that file's path."""

import runpy
import sys

codes = runpy.run_path(sys.argv[1])
print("#pragma once\n\nnamespace flashway::python::codes {")
for name, table in codes.items():
    if isinstance(table, type):
        members = (f"{member} = {code}" for member, code in codes["by_name"](table).items())
        print(f"enum class {name} : long long {{ {', '.join(members)} }};")
print("}")
