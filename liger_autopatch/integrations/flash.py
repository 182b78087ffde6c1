"""transformers' flash attention function, which serves flash-attn 2, 3 and 4, and their builds on the Hub.

Its mask is only the batch's padding, (rows, keys). Causality and windows are arguments of the call. Packed documents
come as `cu_seq_lens_*` or `position_ids`, which it ignores if it has a mask. A padded position's result is zero.
"""

from __future__ import annotations

import inspect
import sys
import types

from torch import nn

from liger_autopatch.core.tracing import flash_loader
from liger_autopatch.core.tracing.library import home, stock_of

MODULE = "transformers.integrations.flash_attention"
POSITIONS, STARTS, KEY_STARTS = "position_ids", "cu_seq_lens_q", "cu_seq_lens_k"
BOUNDARIES = STARTS, KEY_STARTS, "max_length_q", "max_length_k"  # It uses them only if it gets all four.
PACKING = POSITIONS, *BOUNDARIES
_HELPERS = "_flash_attention_forward", "_process_flash_attention_kwargs"


def is_flash(function: types.FunctionType) -> bool:
    return home(function) == MODULE and function.__name__ == "flash_attention_forward"


def is_chosen(implementation: object) -> bool:
    """Whether this value of `attn_implementation` leads to that function. A Hub kernel may have any name."""
    table = getattr(sys.modules.get("transformers.modeling_utils"), "ALL_ATTENTION_FUNCTIONS", {})
    function = table.get(implementation) if isinstance(implementation, str) else None
    return isinstance(function, types.FunctionType) and is_flash(stock_of(function))


def implementation_of(module: nn.Module) -> str:
    return module.config._attn_implementation  # type: ignore[return-value, union-attr]


def keywords_read() -> tuple[str, ...]:
    """The keywords that it hands on and that its helpers take, apart from those in `PACKING`."""
    utilities = vars(sys.modules[flash_loader.MODULE])
    names = [
        name for helper in _HELPERS if helper in utilities for name in inspect.signature(utilities[helper]).parameters
    ]
    return tuple(name for name in dict.fromkeys(names) if name not in PACKING)


def load(implementation: str) -> None:
    """Loads the kernels, as the function does at the start of each call."""
    vars(sys.modules[flash_loader.MODULE])[flash_loader.LOADER](implementation)


def uses_hopper(implementation: str) -> bool:
    """Whether it is version 3 or later, whose kernels use Hopper's matmul instructions."""
    return any(f"{name}{version}" in implementation for name in ("flash_attention_", "flash-attn") for version in "34")
