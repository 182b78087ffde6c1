"""transformers keeps the flash kernels that it has loaded in globals, which change when a model chooses other ones.

So a guard does not name those functions. It requires only that they are still a flash-attn package's own.
"""

from __future__ import annotations

import functools
import re
import types
from collections.abc import Mapping

from .guards import Guards
from .library import home, is_transformers
from .recording import Abort

MODULE = "transformers.modeling_flash_attention_utils"
LOADER = "lazy_import_flash_attention"
# Each key is a global of transformers, and its value is the function's name in flash-attn.
_LOADED = {
    "_flash_fn": "flash_attn_func",
    "_flash_varlen_fn": "flash_attn_varlen_func",
    "_pad_fn": "pad_input",
    "_unpad_fn": "unpad_input",
}


def is_loader(function: types.FunctionType) -> bool:
    return function.__name__ == LOADER and home(function) == MODULE


@functools.lru_cache(maxsize=32)
def _is_flash_attns(function: object, name: str) -> bool:
    """A Hub kernel's module may be named by a hash, but its path names its repository."""
    while str(home(function)).startswith("torch.") and hasattr(function, "__wrapped__"):
        function = function.__wrapped__
    if not isinstance(function, types.FunctionType):
        return function is None
    place = f"{home(function)} {function.__globals__.get('__file__')}"
    return is_transformers(function) or (function.__name__ == name and bool(re.search("flash.attn", place)))


def _has_foreign_kernels(scope: Mapping[str, object]) -> bool:
    return not all([_is_flash_attns(scope.get(held), name) for held, name in _LOADED.items()])


def guard_kernels(guards: Guards, loader: types.FunctionType) -> None:
    test = f"{guards.constant(_has_foreign_kernels)}({guards.constant(loader.__globals__)})"
    if guards.require(test, _has_foreign_kernels(loader.__globals__)):
        raise Abort("its flash kernel is not flash-attn's own, and may compute something else")
