"""The other libraries that replace the same code. `liger-run --doctor` reads this without importing torch."""

from __future__ import annotations

import functools
from typing import NamedTuple


class Patcher(NamedTuple):
    name: str
    how_to_switch_off: str | None  # It is None if the library is of no use without its patches.


PATCHERS = {  # The keys are import names.
    "liger_kernel": Patcher("liger-kernel", "drop use_liger_kernel=True and its apply_liger_kernel_to_* calls"),
    "unsloth": Patcher("Unsloth", "do not import it"),
    "fms_acceleration_foak": Patcher("fms-acceleration", "leave its fast_kernels and fused_lora options off"),
    "cut_cross_entropy": Patcher("cut-cross-entropy", "do not call cce_patch"),
    "trl": Patcher("TRL", None),
}


def function_of(value: object) -> object:
    """What a partial or a bound method calls."""
    while isinstance(value, functools.partial):
        value = value.func
    return getattr(value, "__func__", value)


def package_of(value: object) -> str:
    """The package that defines the code. It is read from the globals, since `functools.wraps` changes `__module__`."""
    value = function_of(value)
    name = getattr(value, "__globals__", {}).get("__name__") or getattr(value, "__module__", None) or ""
    return name.partition(".")[0]


def patcher_of(value: object) -> str | None:
    patcher = PATCHERS.get(package_of(value))
    return patcher.name if patcher else None
