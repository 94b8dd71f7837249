"""Runs one library in a process of its own: worker.py MODULE THREADS.

Each line of input is a request in JSON, and gets one line back.
"""

import importlib
import json
import os
import sys
import time
from typing import Any

import numpy as np

from cases import Attempt, Case, Ways, random_tensors


class Worker:
    def __init__(self, module: str, threads: int) -> None:
        self.library = importlib.import_module(module)
        self.threads = threads
        self.ways: Ways = {}
        self.attempts: dict[str, Attempt] = {}

    def version(self) -> str:
        return str(self.library.version())

    def begin(self, case: dict[str, Any]) -> list[str]:
        self.attempts = {}
        self.ways = self.library.ways(Case(**case), random_tensors(Case(**case)), self.threads)
        return list(self.ways)

    def prepare(self, way: str, results_path: str) -> None:
        attempt = self.ways[way]()
        np.savez(results_path, *attempt.results(attempt.run()))
        self.attempts[way] = attempt

    def time(self, way: str, seconds: float) -> float:
        """The best of as many runs as fit the time, and at least one."""
        best = float("inf")
        start = last = time.perf_counter()
        while last - start < seconds:
            self.attempts[way].run()
            now = time.perf_counter()
            best, last = min(best, now - last), now
        return best


def main() -> None:
    # What a library prints must not get among the replies.
    replies = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)
    worker = Worker(sys.argv[1], int(sys.argv[2]))
    for line in sys.stdin:
        method, *arguments = json.loads(line)
        try:
            reply = {"value": getattr(worker, method)(*arguments)}
        except Exception as error:  # noqa: BLE001 - each library refuses in its own way.
            reply = {"error": " ".join(str(error).split())[:200]}
        print(json.dumps(reply), file=replies)


if __name__ == "__main__":
    main()
