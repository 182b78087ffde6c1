"""transformers' "choosers": wrappers that call an optional package's kernel, or else a PyTorch fallback.

A chooser drops the keywords that its fallback does not name. From 5.27 it raises if it is given document boundaries.
"""

from __future__ import annotations

import inspect
import types

from torch import nn

from liger_autopatch.batch.layout import DOCUMENTS
from .library import closure_of, home

CHOOSER_MODULE = "transformers.integrations.hub_kernels"
IMPLEMENTATION = "implementation"  # the chooser's variable for what it calls
RUNNING_LENGTHS = ("cu_seqlens", "cu_seq_lens_q")
BOUNDARIES = (DOCUMENTS, "seq_idx", *RUNNING_LENGTHS)  # The first two give each token's document number.


def fallback_of(function: object) -> types.FunctionType | None:
    """The chooser's fallback, or None if `function` is not a chooser."""
    if not isinstance(function, types.FunctionType) or home(function) != CHOOSER_MODULE:
        return None
    cells = closure_of(function)
    fallback = cells["torch_function"].cell_contents if {"torch_function", IMPLEMENTATION} <= cells.keys() else None
    return fallback if isinstance(fallback, types.FunctionType) else None


def function_in(value: object, name: str) -> object:
    """With the `kernels` package, a module's function becomes a layer that closes over it."""
    if not isinstance(value, nn.Module):
        return value
    cells = getattr(type(value).forward, "__closure__", None) or ()
    return next((cell.cell_contents for cell in cells if getattr(cell.cell_contents, "__name__", None) == name), None)


def choosers_in(file: dict[str, object]) -> list[types.FunctionType]:
    """`file` is a module's globals."""
    functions = [function_in(value, name) for name, value in list(file.items())]
    found = [inspect.unwrap(f, stop=fallback_of) for f in functions if isinstance(f, types.FunctionType)]  # type: ignore[arg-type]
    return list(filter(fallback_of, found))


def fallbacks_beside(fallback: types.FunctionType) -> list[types.FunctionType]:
    """All the fallbacks in the same file."""
    return list(filter(None, map(fallback_of, choosers_in(fallback.__globals__))))


def chosen_package(chooser: types.FunctionType) -> str | None:
    chosen = closure_of(chooser)[IMPLEMENTATION].cell_contents
    return None if chosen is fallback_of(chooser) else str(getattr(chosen, "__module__", chosen)).partition(".")[0]


def package_to_install(chooser: types.FunctionType) -> str:
    module = closure_of(chooser)["package"].cell_contents
    return chooser.__globals__.get("_PACKAGE_TO_DISTRIBUTION", {}).get(module, module)
