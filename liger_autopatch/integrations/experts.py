"""transformers' experts implementations: which `forward` chooses among them, and whether the user has chosen one."""

from __future__ import annotations

import functools
import sys
import traceback
import types
from collections.abc import Callable

from torch import nn

from liger_autopatch.core.selection import selection

_IMPLEMENTATIONS = "transformers.integrations.moe"
_GROUPED = "grouped_mm"
# Where `grouped_mm` is also the default, a configuration cannot say whether the user chose it. So it is given one of
# two equal strings, told apart by identity. That survives a copy of the configuration, which is still saved as text.
_CHOSEN, _DEFAULT = ("".join(list(_GROUPED)) for _ in range(2))
# Some releases of `generate` switch to this one while they decode, which is no choice of the user's either.
_SWITCHED, _SWITCH = "".join(list("batched_mm")), "_optimize_model_for_decode"
_watched: list[tuple[type, Callable[..., str]]] = []


def has_implementations(function: types.FunctionType) -> bool:
    """Whether this `forward` is transformers' choice among experts implementations."""
    return "_experts_implementation" in function.__code__.co_names


def watch_choices(module: types.ModuleType) -> None:
    model = vars(module).get("PreTrainedModel")
    resolve = getattr(model, "get_correct_experts_implementation", None)
    if model is None or resolve is None or _watched:
        return

    @functools.wraps(resolve)
    def marking(self: object, requested_experts: str | None, *args: object, **kwargs: object) -> str:
        name = resolve(self, requested_experts, *args, **kwargs)
        if any(frame.f_code.co_name == _SWITCH for frame, _ in traceback.walk_stack(None)):
            return next((marked for marked in (_SWITCHED, requested_experts) if marked and marked == name), name)
        if name != _GROUPED:
            return name
        if requested_experts is None or requested_experts is _DEFAULT:
            return _DEFAULT
        selection.invalidate()  # A layer plan's guards compare by value, and would miss this change.
        return _CHOSEN

    _watched.append((model, resolve))
    model.get_correct_experts_implementation = marking


def forget_choices() -> None:
    while _watched:
        model, resolve = _watched.pop()
        model.get_correct_experts_implementation = resolve  # type: ignore[attr-defined]


def chosen_implementation(module: nn.Module) -> str | None:
    """The implementation that the user asked for, if any."""
    name = module.config._experts_implementation  # type: ignore[union-attr]
    default = "auto" if "auto" in sys.modules[_IMPLEMENTATIONS].ALL_EXPERTS_FUNCTIONS else _GROUPED
    return None if name is None or name is _SWITCHED or (name == default and name is not _CHOSEN) else str(name)
