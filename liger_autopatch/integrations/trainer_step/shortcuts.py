"""The places in Trainer's code that get a shortcut. Each gives exactly what the code that it skips would give."""

from __future__ import annotations

import inspect
import sys
import types
from typing import Any, TypeAlias

import torch
from torch import Tensor

from liger_autopatch.core import runtime
from liger_autopatch.core.dispatch.health import Health, health_of
from liger_autopatch.core.selection import selection
from liger_autopatch.core.tracing.trusted import home
from . import walks  # noqa: F401  (the shortcuts use it)
from .rewriting import NotRecognised, Shortcut, with_shortcuts

Trainer: TypeAlias = Any  # This package does not import transformers.
_MODULE = "transformers.trainer"
_ANCHOR = "__liger_trainer_step__"  # Trainer's code finds this module by a global of this name.
_KERNELS = frozenset({"trainer"})

_NAN_FILTER = """
if (
    self.args.logging_nan_inf_filter
    and not is_torch_xla_available()
    and (torch.isnan(tr_loss_step) or torch.isinf(tr_loss_step))
):
    self._tr_loss += self._tr_loss / (1 + self.state.global_step - self._globalstep_last_logged)
else:
    if self._tr_loss.device != tr_loss_step.device:
        raise ValueError(
            f"Calculated loss must be on the original device: {self._tr_loss.device} but device in use is \
{tr_loss_step.device}"
        )
    self._tr_loss += tr_loss_step
"""


def _shortcut(code: str, call: str) -> Shortcut:
    return Shortcut(code, f"{_ANCHOR}.is_on(self) and {_ANCHOR}.{call}")


_PARAMETERS = _shortcut("model.parameters()", "walks.parameters(model)")
_SHORTCUTS = {  # by the name of Trainer's method
    "_run_epoch": [
        _shortcut(_NAN_FILTER, "add_to_logged_loss(self, tr_loss_step)"),
        _shortcut("model.zero_grad()", "walks.zero_grad(model)"),
    ],
    "training_step": [_shortcut("model.train()", "walks.train(model)")],
    "_clip_grad_norm": [_PARAMETERS],
    "_get_grad_norm": [_PARAMETERS],
    "floating_point_ops": [
        _shortcut("self.model.num_parameters(exclude_embeddings=True)", "walks.count_outside_embeddings(self.model)")
    ],
}
_originals: dict[types.FunctionType, types.CodeType] = {}


def _health() -> Health:
    return health_of(_MODULE, "Trainer", "trainer")


def _has_kernels(trainer: Trainer) -> bool:
    return trainer.args.device.type == "cuda" or runtime.INTERPRETED


def is_on(trainer: Trainer) -> bool:
    return not selection.disabled and selection.is_chosen_for(trainer.model, _KERNELS) and _has_kernels(trainer)


def add_to_logged_loss(trainer: Trainer, loss: object) -> bool:
    """Trainer waits for backward to end in order to test the loss for NaN. This makes the same choice on the GPU."""
    _health().count_kernel()
    total = trainer._tr_loss
    is_usual = type(loss) is Tensor and type(total) is Tensor and (loss.shape, loss.device) == ((), total.device)
    if not is_usual or not trainer.args.logging_nan_inf_filter or sys.modules[_MODULE].is_torch_xla_available():
        return False
    assert isinstance(loss, Tensor)
    mean = total / (1 + trainer.state.global_step - trainer._globalstep_last_logged)
    total += torch.where(loss.isfinite(), loss, mean)
    return True


def _rewrite(function: object, shortcuts: list[Shortcut]) -> None:
    if not isinstance(function, types.FunctionType):
        raise NotRecognised("this release does not have it")
    function = inspect.unwrap(function)
    if home(function) != _MODULE:
        raise NotRecognised(f"{home(function)} has replaced it")
    if function not in _originals:
        code = with_shortcuts(function.__code__, "Trainer", shortcuts)
        function.__globals__[_ANCHOR] = sys.modules[__name__]
        _originals[function], function.__code__ = function.__code__, code


def install(trainer: Trainer) -> None:
    """Call it before the trainer trains."""
    if not is_on(trainer):
        return
    _health().entry.formula = "a step's walks over the model, and its test for a NaN loss"
    for name, shortcuts in _SHORTCUTS.items():
        try:
            _rewrite(getattr(sys.modules[_MODULE].Trainer, name, None), shortcuts)
        except NotRecognised as reason:
            _health().count_stock(f"its {name} is left alone: {reason}")


def restore() -> None:
    """The global stays, since a callback may deactivate the kernels while the rewritten code is running."""
    while _originals:
        function, code = _originals.popitem()
        function.__code__ = code
