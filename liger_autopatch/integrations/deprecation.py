"""transformers' decorator that renames a keyword."""

from __future__ import annotations

from collections.abc import Container
from types import FunctionType

from liger_autopatch.core.tracing.trusted import closure_of, home


def beneath_renaming(function: object, keywords: Container[str]) -> object:
    """Unwraps the renaming decorators that would leave a call with these keywords unchanged."""
    while type(function) is FunctionType and home(function) == "transformers.utils.deprecation":
        cells = closure_of(function)
        if "old_name" not in cells or cells["old_name"].cell_contents in keywords:
            break
        function = cells["func"].cell_contents
    return function
