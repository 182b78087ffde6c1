"""The code and objects that probed code may use with no guard."""

from __future__ import annotations

import logging
import os
import sys
import types
from collections.abc import Mapping

import torch
from torch import Tensor, nn

from .guards import PLAIN

# Code that keeps no state which could change a result, and that a program does not edit between steps.
_LIBRARIES = (
    "torch", "transformers.utils", __name__.partition(".")[0], "builtins", "math", "operator", "_operator",
    "functools", "_functools", "itertools", "collections", "contextlib", "typing", "types", "abc", "enum", "numbers",
    "copy", "dataclasses", "inspect", "warnings", "_warnings", "logging", "kernels.layer", "kernels._internals",
    "mambapy",
)  # fmt: skip
_PREFIXES = tuple(f"{name}." for name in _LIBRARIES)
_PYTHONS_FOLDER = os.path.dirname(types.__file__) + os.sep
_IMPURE = frozenset(
    {
        "print",
        "input",
        "eval",
        "exec",
        "globals",
        "__import__",
        "is_inference_mode_enabled",
        "manual_seed",
        "seed",
        "initial_seed",
        "save",
        "load",
    }
)
SETTINGS = (torch.get_default_dtype, torch.get_float32_matmul_precision, torch.are_deterministic_algorithms_enabled)
_CONSTANTS = (*PLAIN, bytes, complex, range, slice, torch.memory_format, torch.layout)


def in_library(module_name: object) -> bool:
    return f"{module_name}.".startswith(_PREFIXES)


def is_pythons(module_name: object) -> bool:
    """A script may have a file of the same name, such as `trace.py`."""
    package = str(module_name).partition(".")[0]
    file = getattr(sys.modules.get(package), "__file__", None)
    return package in sys.stdlib_module_names and (file is None or file.startswith(_PYTHONS_FOLDER))


def home(value: object) -> object:
    """The name of the module that defines some code, or an object's class."""
    if isinstance(value, types.ModuleType):
        return value.__name__
    if isinstance(value, types.FunctionType):
        return value.__globals__.get("__name__")  # `functools.wraps` overwrites `__module__`
    if isinstance(value, types.BuiltinFunctionType):
        return value.__module__ or (value.__self__.__module__ if isinstance(value.__self__, type) else None)
    return (value if isinstance(value, type) else type(value)).__module__


def closure_of(function: types.FunctionType) -> dict[str, types.CellType]:
    return dict(zip(function.__code__.co_freevars, function.__closure__ or (), strict=True))


def is_service(value: object) -> bool:
    """A logger, or one of transformers' tables of implementations, such as `ACT2FN`."""
    is_table = isinstance(value, Mapping) and str(home(value)).startswith("transformers.")
    return is_table or isinstance(value, logging.Logger)


def is_constant(value: object) -> bool:
    is_extension_enum = hasattr(type(value), "__members__")
    return isinstance(value, _CONSTANTS) or is_extension_enum or (home(value) == "numpy" and callable(value))


def is_pure(value: object) -> bool:
    is_operation = callable(value) and not isinstance(value, (nn.Module, Tensor))
    return is_operation and in_library(home(value)) and getattr(value, "__name__", None) not in _IMPURE


def is_known_wrapper(function: types.FunctionType) -> bool:
    """A dispatcher or one of transformers' decorators, for which the function that it wraps is what counts."""
    is_dispatcher = function.__code__.co_filename.startswith("<liger-autopatch")
    return hasattr(function, "__wrapped__") and (is_dispatcher or str(home(function)).startswith("transformers."))
