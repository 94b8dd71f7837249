"""Locks that a fork waits for, so that its child gets whole objects and no lock that is held."""

import os
import threading
import weakref


class _Locks:
    def __init__(self) -> None:
        self._all: weakref.WeakSet[threading.RLock] = weakref.WeakSet()
        self._of_the_set = threading.RLock()
        self._held: list[threading.RLock] = []
        os.register_at_fork(
            before=self._hold, after_in_parent=self._release, after_in_child=self._release
        )

    def new(self) -> "threading.RLock":
        lock = threading.RLock()
        with self._of_the_set:
            self._all.add(lock)
        return lock

    def _hold(self) -> None:
        self._of_the_set.acquire()
        self._held = list(self._all)
        for lock in self._held:
            lock.acquire()

    def _release(self) -> None:
        while self._held:
            self._held.pop().release()
        self._of_the_set.release()


new_lock = _Locks().new
