"""Reads from Python's frames which calls are running, and how one has ended.

transformers tells a cache nothing of its model or of a failure, and has no hook for either.
"""

import dis
import inspect
import sys
from traceback import walk_stack
from types import FrameType
from typing import Any


def running_calls(names: set[str]) -> list[FrameType]:
    """This thread's calls of functions with these names, the outermost first, but no generators."""
    frames = [x for x, _ in walk_stack(sys._getframe(1)) if x.f_code.co_name in names]
    return [x for x in reversed(frames) if not x.f_code.co_flags & inspect.CO_GENERATOR]


def arguments_of(frame: FrameType) -> dict[str, Any]:
    names, _, keywords, values = inspect.getargvalues(frame)
    return {name: values.get(name) for name in names} | (values.get(keywords or "") or {})


def has_returned(frame: FrameType) -> bool:
    return dis.opname[frame.f_code.co_code[frame.f_lasti]].startswith("RETURN_")


def has_raised(frame: FrameType) -> bool:
    running = (x for top in sys._current_frames().values() for x, _ in walk_stack(top))
    return frame not in running and not has_returned(frame)
