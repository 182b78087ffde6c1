"""Where code comes from, and which parts of Python and torch the sandbox lets it use without a proxy."""

from __future__ import annotations

import enum
import operator
import os
import sys
import types

import torch

PLAIN = (bool, int, float, str, type(None), torch.dtype, torch.device, enum.Enum, type, types.EllipsisType)
_PYTHONS_FOLDER = os.path.dirname(types.__file__) + os.sep
_PURE_MODULES = frozenset(
    "math operator _operator itertools functools _functools contextlib typing collections collections.abc".split()
)
_OPERATION_MODULES = frozenset({"torch.nn.functional", "torch.functional"})
_COMPILED_OPERATION_MODULES = frozenset({"_nn", "_linalg", "_fft", "_special"})
_BUILTINS = frozenset(
    "abs all any bool complex dict divmod enumerate filter float frozenset getattr hasattr int iter len list map max "
    "min next object pow range reversed round set setattr delattr slice sorted str sum tuple zip".split()
)
_TORCH_CLASSES = (
    torch.Tensor, torch.Size, torch.dtype, torch.device, torch.finfo, torch.iinfo, torch.autocast, torch.no_grad,
    torch.enable_grad, torch.set_grad_enabled,
)  # fmt: skip
# The recording runs in the caller's modes, and a guard or a pattern's signature covers those.
_MODE_QUERIES = (torch.is_grad_enabled, torch.is_autocast_enabled, torch.get_autocast_dtype, torch.is_tensor)
# These have no arguments and no side effects, so a guard can call them again.
QUERIES = (
    torch.get_default_dtype, torch.get_float32_matmul_precision, torch.are_deterministic_algorithms_enabled,
    torch.jit.is_tracing, torch.jit.is_scripting, torch.compiler.is_compiling, torch.compiler.is_dynamo_compiling,
    torch.compiler.is_exporting, torch.cuda.is_available,
)  # fmt: skip
_ATOMS = (bool, int, float, complex, str, bytes, range, type(None), types.EllipsisType, types.NotImplementedType)
_TORCH_ATOMS = (torch.dtype, torch.device, torch.memory_format, torch.layout)


def is_pythons(module_name: object) -> bool:
    """Whether the module is from the standard library, and not a script's own file such as `trace.py`."""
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


def is_atom(value: object) -> bool:
    """Whether the value is immutable and refers to no other state."""
    kind = type(value)
    return kind in _ATOMS or kind in _TORCH_ATOMS or issubclass(kind, enum.Enum) or _is_numpy_scalar(kind)


def _is_numpy_scalar(kind: type) -> bool:
    return kind.__module__ == "numpy" and any(base.__name__ == "number" for base in kind.__mro__)


def is_among(value: object, known: tuple[object, ...]) -> bool:
    return any(value is item for item in known)


def is_harmless(value: object) -> bool:
    """Whether all that it can do is to compute from its arguments, or to run operations that the recorder sees."""
    if is_among(value, _TORCH_CLASSES) or is_among(value, _MODE_QUERIES):
        return True
    if isinstance(value, type) and issubclass(value, (BaseException, enum.Enum)):
        return True
    if not isinstance(value, (type, types.BuiltinFunctionType, types.FunctionType)):
        return type(value).__module__ == "typing" or type(value).__name__ == "ufunc"
    if isinstance(value, types.FunctionType) and (value.__closure__ or stock_of(value) is not value):
        return False  # It is a decorator's wrapper or a dispatcher, and so runs other code.
    if value is operator.is_ or value is operator.is_not:
        return False
    module = str(home(value))
    if module == "builtins":
        return value.__name__ in _BUILTINS
    if isinstance(value, types.BuiltinFunctionType) and module.startswith("torch"):
        is_operation = value.__qualname__.startswith("_VariableFunctionsClass.")
        return is_operation or module.rpartition(".")[2] in _COMPILED_OPERATION_MODULES
    return module in _PURE_MODULES or module in _OPERATION_MODULES


def is_transformers(value: object) -> bool:
    return str(home(value)).startswith("transformers.")


def has_base(value: object, *names: str) -> bool:
    """`isinstance` for transformers' classes, without importing them."""
    return any(base.__name__ in names and is_transformers(base) for base in type(value).__mro__)


def stock_of(function: types.FunctionType) -> types.FunctionType:
    """The function itself, or the stock code behind one of our dispatchers."""
    is_dispatcher = function.__code__.co_filename.startswith("<liger-autopatch")
    return vars(function)["__wrapped__"] if is_dispatcher else function
