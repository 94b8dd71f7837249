"""Compiles one header-only forward call against this checkout and against release 0.2.0, in turns.

It fails if that takes more than two thirds as long as it did.
"""

import argparse
import os
import subprocess
import tempfile
from pathlib import Path
from statistics import median

from figures import ROOT, gain, machine, parse_arguments, publish, table

RELEASE = "a30f411"
COMPILER = os.environ.get("CXX", "g++")


def cpu_seconds(checkout: Path, libraries: str) -> float:
    flags = ["-std=c++20", "-O2", "-I", f"{checkout}/include", "-isystem", f"{libraries}/include"]
    source = Path(__file__).with_name("one_forward.cc")
    before = os.times()
    subprocess.run([COMPILER, *flags, "-c", "-o", os.devnull, source], check=True)
    after = os.times()
    return sum(after[2:4]) - sum(before[2:4])  # The children's user and system time.


def main() -> None:
    parser = argparse.ArgumentParser(prog="./run compile-time", description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--libraries", required=True, help=argparse.SUPPRESS)
    arguments = parse_arguments(parser, "libraries")
    with tempfile.TemporaryDirectory() as old:
        headers = subprocess.check_output(["git", "-C", ROOT, "archive", RELEASE, "include"])
        subprocess.run(["tar", "--extract", "--directory", old], input=headers, check=True)
        checkouts = [Path(old), ROOT] * arguments.rounds
        times = [cpu_seconds(checkout, arguments.libraries) for checkout in checkouts]
    before, now = times[::2], times[1::2]
    share = gain(now, before)
    version = subprocess.check_output([COMPILER, "-dumpversion"], text=True).strip()
    text = table(
        f"Seconds that {COMPILER} {version} takes at `-O2` for a header-only file with one f32 "
        f"`forward`, on {machine(arguments.publish)}; {arguments.rounds} rounds.",
        ["Now", "Release 0.2.0", "Ratio"],
        [[f"{median(now):.1f}", f"{median(before):.1f}", share]],
    )
    print(text)
    if arguments.publish:
        publish("compile-time", text)
    if share.value > 2 / 3:
        raise SystemExit("that is more than two thirds")


if __name__ == "__main__":
    main()
