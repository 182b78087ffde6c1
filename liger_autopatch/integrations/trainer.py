"""Two settings of transformers' Trainer that would otherwise stop a job, or cost it the fused loss."""

from __future__ import annotations

import contextlib
import functools
import inspect
import sys
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn

from liger_autopatch import reporting
from liger_autopatch.config import KERNELS, rank
from liger_autopatch.core import _torch
from liger_autopatch.core.selection import selection
from . import replaced
from .models import head_layers, is_model_class
from .trainer_step import shortcuts

MODULE = "transformers.trainer"
_LOSSES = frozenset({"fused_linear_cross_entropy", "fused_logprobs"})
_PREPARING = ("train", "evaluate", "predict")  # whichever comes first has accelerate compile the model
_stock: list[tuple[type, str, Callable]] = []


def _stand_in_for_liger_kernel(arguments: Any) -> None:
    """The flag is cleared, since with it Trainer and TRL also pass arguments that only liger-kernel's models take."""
    if not getattr(arguments, "use_liger_kernel", False) or selection.disabled or not selection.is_anything_chosen():
        return
    if not sys.modules["transformers.utils"].is_liger_kernel_available():
        arguments.use_liger_kernel = False
        if reporting.settings.log != "quiet" and rank() == 0:
            reporting.say("liger-kernel is not installed, so use_liger_kernel=True trains on the kernels selected here")


def _warn_of_replaced_model(model: nn.Module, replacer: str) -> None:
    """Its `forward` is not ours, so nothing else sees it being compiled."""
    replaced.note_instances(model)
    reporting.warn_once(
        "compiled loss",
        f"torch_compile=True compiles {type(model).__name__} whole, since {replacer} has replaced its forward. No "
        "kernel runs in compiled code, and padding is not skipped. To keep them, turn torch_compile off.",
    )


def _bodies_to_compile(trainer: Any) -> list[nn.Module]:
    """Empty unless the whole model is about to be compiled, and may have a graph break before its head."""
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
    is_apart = trainer.is_fsdp_enabled or trainer.is_deepspeed_enabled or trainer.args.n_gpu > 1 or trainer.model_init
    if plugin.fullgraph or getattr(plugin, "use_regional_compilation", 0) or is_apart:
        return []
    # A body that only wraps a decoder may be passed by.
    body: nn.Module = model.base_model
    inner = list(body.children())
    bodies = [body, *inner] if len(inner) == 1 and is_model_class(type(inner[0])) else [body]
    is_free = body is not model and not any(getattr(each, _torch.COMPILED_CALL) for each in bodies)
    return bodies if is_free and selection.is_chosen_for(model, _LOSSES) else []


def _compiled_with_gradients(body: nn.Module, options: dict[str, Any]) -> Callable[..., object]:
    """Stock generates uncompiled, since `generate` goes past the compiled wrapper."""
    eager = _torch.uncompiled_call(body)
    compiled = torch.compile(eager, **options)
    return lambda *args, **kwargs: (compiled if torch.is_grad_enabled() else eager)(*args, **kwargs)


@contextlib.contextmanager
def _compiling_the_body_alone(trainer: Any) -> Iterator[None]:
    """Compiled whole, a model must build its logits: they are an output of the graph."""
    if not (bodies := _bodies_to_compile(trainer)):
        yield
        return
    plugin = trainer.accelerator.state.dynamo_plugin
    for body in bodies:
        setattr(body, _torch.COMPILED_CALL, _compiled_with_gradients(body, plugin.to_kwargs()))
    backend, plugin.backend = plugin.backend, type(plugin.backend).NO
    try:
        yield
    finally:
        plugin.backend = backend
        for body in bodies:
            delattr(body, _torch.COMPILED_CALL)


def _with_fused_loss(method: Callable[..., object]) -> Callable[..., object]:
    @functools.wraps(method)
    def wrapper(self: object, *args: object, **kwargs: object) -> object:
        if method.__name__ == "train":
            shortcuts.install(self)
        with _compiling_the_body_alone(self):
            return method(self, *args, **kwargs)

    return wrapper


def watch() -> None:
    """Does nothing until the program has imported Trainer."""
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
        setattr(trainer, name, _with_fused_loss(getattr(trainer, name)))


def forget() -> None:
    shortcuts.restore()
    while _stock:
        setattr(*_stock.pop())
