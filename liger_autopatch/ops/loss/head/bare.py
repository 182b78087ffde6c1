"""Defers the logits of a head that the script calls itself, on the output of a model's body.

A body does not know its head. So after one has run alone, any `nn.Linear` that is called outside every model, and has
an output for each token of that body's vocabulary, returns deferred logits. That is safe for any linear layer.
"""

from __future__ import annotations

from collections.abc import Callable

from torch import Tensor, nn

from liger_autopatch.core import _torch
from liger_autopatch.core.dispatch.attempt import attempt
from liger_autopatch.core.dispatch.health import Health
from liger_autopatch.core.dispatch.patched import PATCHED
from liger_autopatch.core.dispatch.scope import Args, Override, running
from liger_autopatch.core.selection import selection
from liger_autopatch.integrations.models import stored_weight, vocabulary_of
from liger_autopatch.ops.loss.logits.creation import defer_head, require_support
from liger_autopatch.ops.loss.logits.source import LogitsSource
from .operands import is_decoding, operands_of
from .patience import patience_with


class BareHead:
    def __init__(
        self, body: nn.Module, health: Health, distillation: Health | None, on_first: Callable[[LogitsSource], None]
    ) -> None:
        self.vocabulary, self.revision = vocabulary_of(body), selection.revision
        self.health, self.distillation, self.on_first = health, distillation, on_first
        self.was_called = False  # A script may call the head on one slice after another.

    def override_head(self) -> None:
        if self.vocabulary and (patched := PATCHED.get(nn.Linear.forward)):
            running.after_body[patched] = Override(self._project, None)

    def _project(self, args: Args) -> Tensor | None:
        layer, x = args
        weight = stored_weight(layer)
        if (
            weight is None
            or weight.shape[:1] != (self.vocabulary,)
            or not isinstance(x, Tensor)
            or is_decoding(layer, x)
        ):
            return None
        # Forward-mode AD is off in a custom Function's forward, which is likely to be a fused loss of its own.
        is_wanted = self.revision == selection.revision and not selection.disabled and _torch.is_forward_ad_enabled()
        if not is_wanted or not patience_with(layer).defers_next_call():
            return None
        return attempt(self.health, self._defer, None, args, counts=False)

    def _defer(self, layer: nn.Module, x: Tensor) -> Tensor:
        head = operands_of((layer, x))
        require_support()
        deferred, source = defer_head(self.health, head, None, self.was_called)
        source.on_outcome, source.distillation = patience_with(layer).note_outcome, self.distillation
        source.copy_weight()
        if self.was_called:
            source.losses = 1
        else:
            self.on_first(source)
        self.was_called = True
        return deferred
