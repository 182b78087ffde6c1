"""Two settings of transformers' Trainer that would otherwise stop a job, or cost it the fused loss."""

from __future__ import annotations

import contextlib
import functools
import inspect
import sys
from collections.abc import Callable, Iterator
from typing import Any

from torch import nn

from .. import _torch, reporting
from ..config import rank
from ..selection import selection
from . import replaced
from .models import head_layers, is_model_class

MODULE = "transformers.trainer"
_LOSSES = frozenset({"fused_linear_cross_entropy", "fused_logprobs"})
_stock: list[tuple[type, str, Callable]] = []


def _stand_in_for_liger_kernel(arguments: Any) -> None:
    """The flag is cleared, since with it Trainer and TRL also pass arguments that only liger-kernel's models take."""
    if not getattr(arguments, "use_liger_kernel", False) or selection.disabled or not selection.is_anything_chosen():
        return
    if not sys.modules["transformers.utils"].is_liger_kernel_available():
        arguments.use_liger_kernel = False
        if reporting.settings.log != "quiet" and rank() == 0:
            reporting.say("liger-kernel is not installed, so use_liger_kernel=True trains on the kernels selected here")


def _body_to_compile(trainer: Any) -> nn.Module | None:
    """None unless the whole model is about to be compiled, and may have a graph break before its head."""
    plugin = trainer.accelerator.state.dynamo_plugin
    is_apart = trainer.is_fsdp_enabled or trainer.is_deepspeed_enabled or trainer.args.n_gpu > 1 or trainer.model_init
    if plugin.backend.value == "NO" or plugin.fullgraph or plugin.use_regional_compilation or is_apart:
        return None
    model = next((part for part in trainer.model.modules() if is_model_class(type(part)) and head_layers(part)), None)
    if model is None or selection.disabled or replaced.replacer_of(model):
        return None
    body: nn.Module = model.base_model
    is_fused = selection.is_chosen_for(model, _LOSSES)
    return body if is_fused and body is not model and not getattr(body, _torch.COMPILED_CALL) else None


@contextlib.contextmanager
def _compiling_the_body_alone(trainer: Any) -> Iterator[None]:
    """Compiled whole, a model must build its logits: they are an output of the graph."""
    if (body := _body_to_compile(trainer)) is None:
        yield
        return
    plugin = trainer.accelerator.state.dynamo_plugin
    body.compile(**plugin.to_kwargs())
    backend, plugin.backend = plugin.backend, type(plugin.backend).NO
    try:
        yield
    finally:
        plugin.backend = backend
        delattr(body, _torch.COMPILED_CALL)


def watch() -> None:
    """Does nothing until the program has imported Trainer."""
    trainer = getattr(sys.modules.get(MODULE), "Trainer", None)
    if trainer is None or _stock:
        return
    create, train = trainer.__init__, trainer.train
    names = list(inspect.signature(create).parameters)

    @functools.wraps(create)
    def creating(*args: object, **kwargs: object) -> None:
        _stand_in_for_liger_kernel({**dict(zip(names, args, strict=False)), **kwargs}.get("args"))
        create(*args, **kwargs)

    @functools.wraps(train)
    def training(self: object, *args: object, **kwargs: object) -> object:
        with _compiling_the_body_alone(self):
            return train(self, *args, **kwargs)

    _stock.extend([(trainer, "__init__", create), (trainer, "train", train)])
    trainer.__init__, trainer.train = creating, training


def forget() -> None:
    while _stock:
        setattr(*_stock.pop())
