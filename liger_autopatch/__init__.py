"""Fused Triton kernels for Hugging Face models, switched on by one environment variable."""

from __future__ import annotations

# This file runs as every Python program starts with LIGER_KERNELS set, so its functions are imported on first use.
TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

    from .api import activate, apply, apply_liger_kernel, deactivate, disabled, report

__version__ = "0.1.0"
__all__ = ["activate", "apply", "apply_liger_kernel", "deactivate", "disabled", "report"]


def __getattr__(name: str) -> Any:
    prefix = "apply_liger_kernel_to_"
    if name not in __all__ and not name.startswith(prefix):
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from . import api

    return api.for_model_type(name.removeprefix(prefix)) if name.startswith(prefix) else getattr(api, name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
