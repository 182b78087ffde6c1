"""What a function's bytecode names and contains, including that of its inner functions and comprehensions."""

from __future__ import annotations

import dis
import functools
import types
from typing import NamedTuple


def instructions(code: types.CodeType) -> list[dis.Instruction]:
    """The code's own instructions, without the prefixes that only widen an argument."""
    return [step for step in dis.get_instructions(code) if step.opname != "EXTENDED_ARG"]


class Uses(NamedTuple):
    names: tuple[str, ...]  # globals, attributes, and strings that `getattr` could be given
    chains: tuple[tuple[str, ...], ...]  # a global, then each attribute read straight from it


@functools.lru_cache(maxsize=1024)
def uses_of(code: types.CodeType) -> Uses:
    inner = [uses_of(constant) for constant in code.co_consts if isinstance(constant, types.CodeType)]
    chains: list[tuple[str, ...]] = []
    in_chain = False
    for step in instructions(code):
        if in_chain and step.opname in ("LOAD_ATTR", "LOAD_METHOD") and not step.is_jump_target:
            chains[-1] += (step.argval,)
        elif in_chain := step.opname == "LOAD_GLOBAL":
            chains.append((step.argval,))
    strings = [constant for constant in code.co_consts if isinstance(constant, str) and constant.isidentifier()]
    names = [*code.co_names, *strings, *(name for uses in inner for name in uses.names)]
    chains += [chain for uses in inner for chain in uses.chains]
    return Uses(tuple(dict.fromkeys(names)), tuple(dict.fromkeys(chains)))


@functools.lru_cache(maxsize=1024)
def has_handlers(code: types.CodeType) -> bool:
    """Whether the code has a `with` or `try` block."""
    handlers = ("WITH_EXCEPT_START", "POP_EXCEPT", "SETUP_FINALLY")
    inner = (constant for constant in code.co_consts if isinstance(constant, types.CodeType))
    return any(step.opname in handlers for step in dis.get_instructions(code)) or any(map(has_handlers, inner))


def is_in_handled_block(code: types.CodeType, offset: int) -> bool:
    """Whether the instruction at this offset is inside a `with` or `try` block."""
    if (entries := getattr(dis.Bytecode(code), "exception_entries", None)) is not None:
        return any(entry.start <= offset < entry.end for entry in entries)
    blocks = [step for step in instructions(code) if step.opname in ("SETUP_FINALLY", "SETUP_WITH")]  # Python 3.10
    return any(step.offset < offset < step.argval for step in blocks)
