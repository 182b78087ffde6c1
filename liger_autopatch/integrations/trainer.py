"""Handles two settings of transformers' Trainer.

`use_liger_kernel=True` would stop a job where liger-kernel is not installed. `torch_compile=True` would cost it the
fused loss, so only the body is compiled: the base model, without its output head.
"""

from __future__ import annotations

import functools
import inspect
import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from liger_autopatch import reporting
from liger_autopatch.config import KERNELS, rank
from liger_autopatch.core import _torch
from liger_autopatch.core.selection import selection
from . import replaced
from .models import head_layers, is_model_class

MODULE = "transformers.trainer"
_LOSSES = frozenset({"fused_linear_cross_entropy", "fused_logprobs"})
_PREPARING = ("train", "evaluate", "predict")  # The first of these to run makes accelerate compile the model.
_stock: list[tuple[type, str, Callable]] = []


def _stand_in_for_liger_kernel(arguments: Any) -> None:
    """Clears the flag, since with it Trainer and TRL also pass arguments that only liger-kernel's models take."""
    if not getattr(arguments, "use_liger_kernel", False) or selection.disabled or not selection.is_anything_chosen():
        return
    if not sys.modules["transformers.utils"].is_liger_kernel_available():
        arguments.use_liger_kernel = False
        if reporting.settings.log != "quiet" and rank() == 0:
            reporting.say("liger-kernel is not installed, so use_liger_kernel=True trains on the kernels selected here")


def _warn_of_replaced_model(model: nn.Module, replacer: str) -> None:
    """The model's `forward` has no dispatcher, so nothing else would notice that it is compiled."""
    replaced.note_instances(model)
    reporting.warn_once(
        "compiled loss",
        f"torch_compile=True compiles {type(model).__name__} whole, since {replacer} has replaced its forward. No "
        "kernel runs in compiled code, and padding is not skipped. To keep them, turn torch_compile off.",
    )


def _bodies_to_compile(trainer: Any) -> list[nn.Module]:
    """Returns none unless the whole model is about to be compiled, and a graph break before its head is allowed."""
    plugin = trainer.accelerator.state.dynamo_plugin
    if plugin.backend.value == "NO" or selection.disabled:
        return []
    model = next((part for part in trainer.model.modules() if is_model_class(type(part)) and head_layers(part)), None)
    if model is None:
        return []
    if replacer := replaced.replacer_of(model):
        if selection.is_chosen_for(model, frozenset(KERNELS)):
            _warn_of_replaced_model(model, replacer)
        return []
    is_parallel = trainer.is_fsdp_enabled or trainer.is_deepspeed_enabled or trainer.args.n_gpu > 1
    if plugin.fullgraph or getattr(plugin, "use_regional_compilation", 0) or is_parallel or trainer.model_init:
        return []
    # If the body only wraps a decoder, the model may call that decoder directly.
    body: nn.Module = model.base_model
    inner = list(body.children())
    bodies = [body, *inner] if len(inner) == 1 and is_model_class(type(inner[0])) else [body]
    can_compile = body is not model and not any(getattr(each, _torch.COMPILED_CALL) for each in bodies)
    return bodies if can_compile and selection.is_chosen_for(model, _LOSSES) else []


def _compiled_with_gradients(body: nn.Module, options: dict[str, Any]) -> Callable[..., object]:
    """Calls without gradients stay eager, because stock's `generate` bypasses the compiled wrapper too."""
    eager = _torch.uncompiled_call(body)
    compiled = torch.compile(eager, **options)
    return lambda *args, **kwargs: (compiled if torch.is_grad_enabled() else eager)(*args, **kwargs)


def _compiling_the_body_alone(method: Callable[..., object]) -> Callable[..., object]:
    """Wraps a Trainer method. A model that is compiled whole must build its logits, which are a graph output."""

    @functools.wraps(method)
    def wrapper(self: Any, *args: object, **kwargs: object) -> object:
        if not (bodies := _bodies_to_compile(self)):
            return method(self, *args, **kwargs)
        plugin = self.accelerator.state.dynamo_plugin
        for body in bodies:
            setattr(body, _torch.COMPILED_CALL, _compiled_with_gradients(body, plugin.to_kwargs()))
        backend, plugin.backend = plugin.backend, type(plugin.backend).NO
        try:
            return method(self, *args, **kwargs)
        finally:
            plugin.backend = backend
            for body in bodies:
                delattr(body, _torch.COMPILED_CALL)

    return wrapper


def _preceded_by(prepare: Callable[[object], None], train: Callable[..., object]) -> Callable[..., object]:
    @functools.wraps(train)
    def wrapper(self: object, *args: object, **kwargs: object) -> object:
        prepare(self)
        return train(self, *args, **kwargs)

    return wrapper


def watch(before_training: Callable[[object], None]) -> None:
    """Wraps Trainer's methods, once the program has imported it."""
    trainer = getattr(sys.modules.get(MODULE), "Trainer", None)
    if trainer is None or _stock:
        return
    create = trainer.__init__
    names = list(inspect.signature(create).parameters)

    @functools.wraps(create)
    def creating(*args: object, **kwargs: object) -> None:
        _stand_in_for_liger_kernel({**dict(zip(names, args, strict=False)), **kwargs}.get("args"))
        create(*args, **kwargs)

    _stock.extend((trainer, name, getattr(trainer, name)) for name in ("__init__", *_PREPARING))
    trainer.__init__ = creating
    for name in _PREPARING:
        setattr(trainer, name, _compiling_the_body_alone(getattr(trainer, name)))
    trainer.train = _preceded_by(before_training, trainer.train)


def forget() -> None:
    while _stock:
        setattr(*_stock.pop())
