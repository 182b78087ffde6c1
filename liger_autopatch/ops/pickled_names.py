"""Keeps checkpoints loadable that hold one of the public kernel functions or variants.

A pickle names a function by the module that defined it when the pickle was made.
"""

import importlib
import sys
import types

_FORMER_MODULES = {
    "kernels": "activations experts losses norms projections rotary",
    "ops": "activations chunked_scan convolution cross_entropy divergence experts norms projections rotary "
    "selective_scan",
}


class _FormerModule(types.ModuleType):
    def __getattr__(self, name: str) -> object:
        if name.startswith("_"):  # Tools that inspect every loaded module ask for such names.
            raise AttributeError(name)
        return getattr(importlib.import_module("liger_autopatch.kernels"), name)


def register() -> None:
    for package, modules in _FORMER_MODULES.items():
        for module in modules.split():
            name = f"liger_autopatch.{package}.{module}"
            sys.modules[name] = _FormerModule(name)
