"""Stops a recording at an `is` that could compare two tensors.

Each result has a stand-in of its own, even where the real operation hands back its input, so the answer could be wrong.
`is` cannot be overloaded. The lines that have one are watched instead, in the recording's own thread.
"""

from __future__ import annotations

import dis
import functools
import sys
from collections.abc import Callable
from types import CodeType, FrameType

from .recording import Abort


@functools.lru_cache(maxsize=1024)
def _lines_with_tests(code: CodeType, functions: frozenset[str]) -> frozenset[int | None]:
    """The lines with an `is` whose right side is not a constant, a global or one of its closure's `functions`."""
    offsets, is_fixed = [], False
    for step in dis.get_instructions(code):
        is_fixed &= not step.is_jump_target
        if step.opname == "IS_OP" and not is_fixed:
            offsets.append(step.offset)
        if step.opname not in ("LOAD_ATTR", "EXTENDED_ARG"):
            is_fixed = step.opname in ("LOAD_CONST", "LOAD_COMMON_CONSTANT", "LOAD_GLOBAL")
            is_fixed |= step.opname == "LOAD_DEREF" and step.argval in functions
    return frozenset(line for start, end, line in code.co_lines() if any(start <= at < end for at in offsets))


class IdentityTests:
    def __init__(self) -> None:
        self._watched: dict[CodeType, frozenset[int | None]] = {}  # the lines to watch in each code object
        self._earlier_tracer = sys.gettrace()

    def watch(self, code: CodeType, functions: frozenset[str] = frozenset()) -> None:
        if lines := _lines_with_tests(code, functions):
            self._watched[code] = lines.union(self._watched.get(code, ()))
            sys.settrace(self._trace)
        for inner in code.co_consts:
            if isinstance(inner, CodeType):
                self.watch(inner)

    def _trace(self, frame: FrameType, event: str, _argument: object) -> Callable | None:
        if frame.f_code not in self._watched:
            return None
        if event == "line" and frame.f_lineno in self._watched[frame.f_code]:
            raise Abort(f"{frame.f_code.co_name} asks whether two values are one object, which stand-ins cannot tell")
        return self._trace

    def stop(self) -> None:
        if self._watched:
            sys.settrace(self._earlier_tracer)
