"""transformers' choice between an optional package's kernel and a PyTorch function of its own, its fallback.

The chooser drops the keywords that the fallback does not name, and from 5.27 it raises on documents' boundaries.
"""

from __future__ import annotations

import types

from ..batch.separation import DOCUMENTS
from .trusted import closure_of, home

_MODULE = "transformers.integrations.hub_kernels"
IMPLEMENTATION = "implementation"  # the chooser's variable for what it calls
# A number for each token, which changes between documents, or as in the last their running lengths.
BOUNDARIES = (DOCUMENTS, "seq_idx", "cu_seqlens")


def fallback_of(function: object) -> types.FunctionType | None:
    """None if `function` is no chooser."""
    if not isinstance(function, types.FunctionType) or home(function) != _MODULE:
        return None
    cells = closure_of(function)
    fallback = cells["torch_function"].cell_contents if {"torch_function", IMPLEMENTATION} <= cells.keys() else None
    return fallback if isinstance(fallback, types.FunctionType) else None


def chosen_package(chooser: types.FunctionType) -> str | None:
    chosen = closure_of(chooser)[IMPLEMENTATION].cell_contents
    return None if chosen is fallback_of(chooser) else str(getattr(chosen, "__module__", chosen)).partition(".")[0]


def package_to_install(chooser: types.FunctionType) -> str:
    module = closure_of(chooser)["package"].cell_contents
    return chooser.__globals__.get("_PACKAGE_TO_DISTRIBUTION", {}).get(module, module)
