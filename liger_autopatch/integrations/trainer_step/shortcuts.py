"""The places in Trainer's code that get a shortcut. Each gives exactly what the code that it skips would give."""

from __future__ import annotations

import ast
import contextlib
import sys
import weakref
from collections.abc import Callable, Iterator
from types import ModuleType
from typing import Any, TypeAlias

import torch
from torch import Tensor, nn

from liger_autopatch.core import runtime
from liger_autopatch.core.dispatch.health import Health, health_of
from liger_autopatch.core.dispatch.rewriting import NotRecognised, Rewrites, placed_at
from liger_autopatch.core.selection import selection
from liger_autopatch.reporting import harmless
from . import head, labelled, metrics, reference_pass, walks
from .inserting import ANCHOR, Shortcut, insert_shortcuts

Trainer: TypeAlias = Any  # This package does not import transformers.
_MODULE = "transformers.trainer"
_KERNELS = frozenset({"trainer"})
_rewrites = Rewrites({ANCHOR: sys.modules[__package__]})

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
    return Shortcut(code, f"{ANCHOR}.shortcuts.is_on(self) and {ANCHOR}.{call}")


_PARAMETERS = _shortcut("model.parameters()", "walks.parameters(model)")
_SHORTCUTS = {  # by the name of Trainer's method
    "_run_epoch": [
        _shortcut(_NAN_FILTER, "shortcuts.add_to_logged_loss(self, tr_loss_step)"),
        _shortcut("model.zero_grad()", "walks.zero_grad(model)"),
    ],
    "training_step": [
        _shortcut("model.train()", "shortcuts.begin_step(model)"),
        Shortcut(
            "self.accelerator.backward(loss, **kwargs)",
            f"{ANCHOR}.metrics.backward(self.accelerator.backward, loss, kwargs)",
        ),
    ],
    "_clip_grad_norm": [_PARAMETERS],
    "_get_grad_norm": [_PARAMETERS],
    "floating_point_ops": [
        _shortcut("self.model.num_parameters(exclude_embeddings=True)", "walks.count_outside_embeddings(self.model)")
    ],
}


def _health() -> Health:
    return health_of(_MODULE, "Trainer", "trainer")


def _has_kernels(trainer: Trainer) -> bool:
    return trainer.args.device.type == "cuda" or runtime.INTERPRETED


def is_on(trainer: Trainer) -> bool:
    model = getattr(trainer, "model", None)  # A hyperparameter search, or a script that frees memory, removes it.
    if model is None or selection.disabled:
        return False
    # `apply` may have been given the model before PEFT wrapped it.
    inner = model.get_base_model() if type(model).__module__.startswith("peft.peft_model") else model
    return any(selection.is_chosen_for(each, _KERNELS) for each in (model, inner)) and _has_kernels(trainer)


def epoch(trainer: Trainer) -> contextlib.AbstractContextManager[None]:
    models = [getattr(trainer, name, None) for name in ("model_wrapped", "model", "ref_model")]
    return walks.epoch(is_on(trainer), *models)


def begin_step(model: nn.Module) -> bool:
    _health().count_kernel()
    return walks.train(model)


def add_to_logged_loss(trainer: Trainer, loss: object) -> bool:
    """Trainer waits for backward to end in order to test the loss for NaN. This makes the same choice on the GPU."""
    total = trainer._tr_loss
    is_usual = type(loss) is Tensor and type(total) is Tensor and (loss.shape, loss.device) == ((), total.device)
    if not is_usual or not trainer.args.logging_nan_inf_filter or sys.modules[_MODULE].is_torch_xla_available():
        return False
    assert isinstance(loss, Tensor)
    mean = total / (1 + trainer.state.global_step - trainer._globalstep_last_logged)
    total += torch.where(loss.isfinite(), loss, mean)
    return True


def logs_later(trainer: Trainer) -> bool:
    """With several processes the metrics are gathered, and all ranks must do that at the same point."""
    return is_on(trainer) and trainer.accelerator.num_processes == 1


def _serves_head(trainer: Trainer) -> bool:
    """All TRL's models share one head function, so it is served only while this trainer trains."""
    if not (trainer.is_in_train and is_on(trainer)):
        return False
    if getattr(trainer.args, "precompute_ref_log_probs", False):
        # An untrained model ties with its reference. Other rounding would break the ties, and change the accuracy.
        head.health().count_stock(harmless("TRL's own head has precomputed the reference's log-probabilities"))
        return False
    return True


@contextlib.contextmanager
def _reporting(name: str) -> Iterator[None]:
    try:
        yield
    except NotRecognised as reason:
        _health().count_stock(harmless(f"{name} is left alone: {reason}"))


def _try(owner: type | ModuleType, name: str, package: str, change: Callable[[ast.FunctionDef], None]) -> None:
    function = getattr(owner, name, None)
    with _reporting(f"{owner.__name__}.{name}"):
        _rewrites.rewrite(function.fget if isinstance(function, property) else function, package, change)


def _change_trainer(method: ast.FunctionDef) -> None:
    insert_shortcuts(_SHORTCUTS[method.name], method)
    if method.name == "_run_epoch":
        block = placed_at(method, f"with {ANCHOR}.shortcuts.epoch(self): pass")
        assert isinstance(block, ast.With)
        block.body, method.body = method.body, [block]


def install(trainer: Trainer) -> None:
    """Call it before the trainer trains."""
    if not is_on(trainer):
        return
    _health().entry.formula = "a step's walks over the model, and its waits for numbers that are only logged"
    for name in _SHORTCUTS:
        _try(sys.modules[_MODULE].Trainer, name, _MODULE, _change_trainer)
    for kind in type(trainer).__mro__:
        names = [name for name in ("_compute_loss", "compute_loss") if name in vars(kind)]
        if names and kind.__module__.startswith("trl."):
            _try(kind, names[0], "trl", metrics.defer_logging)
    if any(kind.__module__.startswith("trl.") for kind in type(trainer).__mro__):
        for owner, name, package, change in reference_pass.changes():
            _try(owner, name, package, change)
        for model in (trainer.model, getattr(trainer, "ref_model", None)):
            if (forward := labelled.forward_of(model)) is not None:
                with _reporting("TRL's forward"):
                    _rewrites.rewrite(forward, labelled.MODULE, labelled.change, unwraps=False)
        reference = weakref.ref(trainer)
        head.install(lambda: (alive := reference()) is not None and _serves_head(alive))


def restore() -> None:
    _rewrites.restore()
    head.restore()
