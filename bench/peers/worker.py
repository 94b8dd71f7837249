"""Runs one library in a process of its own: worker.py MODULE THREADS.

Each line of input is a request in JSON, and gets one line back.
"""

import importlib
import json
import os
import sys
import time
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from cases import Attempt, Case, Ways, additive_mask, random_tensors
from pieces import ways_in_pieces


class Worker:
    def __init__(self, module: str, threads: int) -> None:
        self.library = importlib.import_module(module)
        self.threads = threads
        self.ways: dict[str, Ways] = {}
        self.attempts: dict[tuple[str, str], Attempt] = {}

    def version(self) -> str:
        return str(self.library.version())

    def begin(self, fields: dict[str, Any], types: list[str], in_pieces: bool) -> list[list[str]]:
        """Returns each way as the type that it takes the case's values in, and a name."""
        self.attempts, self.ways = {}, {}
        additive_mask.cache_clear()
        tensors = random_tensors(Case(**fields))
        offer = partial(self.library.ways, threads=self.threads)
        for element_type in types:
            case = replace(Case(**fields), type=element_type)
            self.ways[element_type] = offer(case, tensors)
            if in_pieces:
                self.ways[element_type] |= ways_in_pieces(case, tensors, offer)
        return [[element_type, way] for element_type, ways in self.ways.items() for way in ways]

    def prepare(self, element_type: str, way: str, results_path: str) -> None:
        attempt = self.ways[element_type][way]()
        np.savez(results_path, *attempt.results(attempt.run()))
        self.attempts[element_type, way] = attempt

    def time(self, element_type: str, way: str, seconds: float) -> float:
        """The best of as many runs as fit the time, and at least one."""
        best = float("inf")
        start = last = time.perf_counter()
        while last - start < seconds:
            self.attempts[element_type, way].run()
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
