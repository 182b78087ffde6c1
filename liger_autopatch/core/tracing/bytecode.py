"""What a function's bytecode names outside itself, that of its inner functions and comprehensions included."""

from __future__ import annotations

import dis
import functools
import types
from typing import NamedTuple


class Uses(NamedTuple):
    codes: tuple[types.CodeType, ...]
    names: tuple[str, ...]  # of globals and attributes, and strings that `getattr` could be given
    chains: tuple[tuple[str, ...], ...]  # a global or enclosing variable, then each attribute read straight from it
    imports: tuple[str, ...]
    sets_variable: bool  # a global or enclosing one
    sets_attribute: bool  # of any object


@functools.lru_cache(maxsize=1024)
def uses_of(code: types.CodeType, enclosing: tuple[str, ...]) -> Uses:
    """`enclosing` are the free variables that outlive a call of the outermost function."""
    inner = [
        uses_of(constant, tuple(name for name in constant.co_freevars if name in enclosing))
        for constant in code.co_consts
        if isinstance(constant, types.CodeType)
    ]
    steps = [step for step in dis.get_instructions(code) if step.opname != "EXTENDED_ARG"]
    chains: list[tuple[str, ...]] = []
    in_chain = sets_variable = False
    for step in steps:
        is_outside = step.opname.endswith("_GLOBAL") or (step.opname.endswith("_DEREF") and step.argval in enclosing)
        if in_chain and step.opname in ("LOAD_ATTR", "LOAD_METHOD") and not step.is_jump_target:
            chains[-1] += (step.argval,)
        elif in_chain := is_outside and step.opname.startswith("LOAD"):
            chains.append((step.argval,))
        else:
            sets_variable |= is_outside
    strings = [constant for constant in code.co_consts if isinstance(constant, str) and constant.isidentifier()]
    own = Uses(
        (code,),
        (*code.co_names, *strings),
        tuple(chains),
        tuple(step.argval for step in steps if step.opname == "IMPORT_NAME"),
        sets_variable,
        any(step.opname in ("STORE_ATTR", "DELETE_ATTR") for step in steps) or "setattr" in code.co_names,
    )
    codes, names, paths, imports, variables, attributes = zip(own, *inner, strict=True)
    return Uses(_joined(codes), _joined(names), _joined(paths), _joined(imports), any(variables), any(attributes))


def _joined(parts: tuple[tuple, ...]) -> tuple:
    return tuple(dict.fromkeys(item for part in parts for item in part))
