"""Finds who gets a model's results from the stack, which works even where TRL or PEFT has replaced its `forward`."""

from __future__ import annotations

import functools
import inspect
import itertools
import sys
from types import CodeType, FrameType
from typing import NamedTuple

from torch import nn

from liger_autopatch.core import _torch
from liger_autopatch.core.dispatch.scope import Kwargs
from liger_autopatch.core.tracing.bytecode import instructions
from liger_autopatch.integrations import bodies, trainer
from liger_autopatch.integrations.models import is_model_class

# This code may stand between a model and its caller. It passes results on, and at most casts them or hooks backward.
_PASS_THROUGH_PACKAGES = (
    "torch.nn.modules.module", "torch.nn.parallel.distributed", "torch.distributed.fsdp", "torch.amp",
    "accelerate.utils.operations", "deepspeed.runtime.engine", "deepspeed.utils.nvtx",
)  # fmt: skip


class Root(NamedTuple):
    """The outermost call of a model that leads to this point through nothing but the libraries' own code."""

    model: nn.Module
    arguments: Kwargs  # all of the arguments, by name
    keeps_only_loss: bool  # Its caller is known to drop the other results.


def _module_of(frame: FrameType) -> str:
    return frame.f_globals.get("__name__", "")


def _is_trainers(frame: FrameType | None, name: str) -> bool:
    return frame is not None and frame.f_code.co_name == name and _module_of(frame) == trainer.MODULE


@functools.lru_cache(maxsize=256)
def _calls_for_loss(code: CodeType) -> list[range]:
    """The offsets of each call like `model(...).loss`, which gives its result no name."""
    steps = instructions(code)
    return [
        range(call.offset, after.offset)
        for call, after in itertools.pairwise(steps)
        if call.opname.startswith("CALL") and (after.opname, after.argval) == ("LOAD_ATTR", "loss")
    ]


def _keeps_only_loss(frame: FrameType | None) -> bool:
    while frame is not None and _module_of(frame).startswith(_PASS_THROUGH_PACKAGES):
        if frame.f_code is _torch.MODULE_CALL_CODE and bodies.is_watched(frame.f_locals["self"]):
            return False
        frame = frame.f_back
    if frame is None or not _is_trainers(frame, "compute_loss"):
        return frame is not None and any(frame.f_lasti in call for call in _calls_for_loss(frame.f_code))
    local, caller = frame.f_locals, frame.f_back
    if local.get("labels", True) is not None or getattr(local["self"], "compute_loss_func", None) is not None:
        return False  # Trainer computes the loss from the logits, or has the script do it.
    if not local.get("return_outputs", True):
        return True
    return _is_trainers(caller, "prediction_step") and bool(caller and caller.f_locals.get("prediction_loss_only"))


def find_root() -> Root | None:
    """Returns None if the script has called `forward` directly."""
    frame: FrameType | None = sys._getframe(1)
    found = None
    while frame is not None and bodies.is_library(_module_of(frame)) and _module_of(frame) != trainer.MODULE:
        if frame.f_code is _torch.MODULE_CALL_CODE:
            kind = type(frame.f_locals["self"])
            if is_model_class(kind) or any(base.__module__.startswith("peft.") for base in kind.__mro__):
                found = frame
        frame = frame.f_back
    if found is None:
        return None
    model, args, kwargs = (found.f_locals[name] for name in ("self", "args", "kwargs"))
    names = inspect.signature(model.forward).parameters if args else ()
    return Root(model, dict(zip(names, args, strict=False), **kwargs), _keeps_only_loss(found))
