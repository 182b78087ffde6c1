"""The task model around a body. It has the labels, and returns the logits."""

from __future__ import annotations

import threading
from collections.abc import Callable
from dataclasses import dataclass, field

from torch import Tensor, nn

from ..compat.models import head_layers
from .watch import CallWatch

IGNORED = -100


@dataclass
class Task:
    model: nn.Module
    labels: object
    shift_labels: object
    watches: list[CallWatch] = field(default_factory=list)  # of the bodies whose positions are those of its logits
    token_loss: Callable[[object], bool] | None = None  # whether a loss is transformers' token loss, unchanged

    @property
    def is_encoder_decoder(self) -> bool:
        return bool(getattr(getattr(self.model, "config", None), "is_encoder_decoder", False))

    def token_labels(self, shape: tuple[int, ...]) -> Tensor | None:
        """The labels, if there is one for each position of a body's batch."""
        labels = self.labels if self.shift_labels is None else self.shift_labels
        return labels if type(labels) is Tensor and labels.shape == shape and not self.is_encoder_decoder else None

    def positions_with_loss(self, labels: Tensor) -> Tensor:
        """A position predicts its own label or the next, depending on the model. Both count."""
        labelled = labels != IGNORED
        if self.shift_labels is None:
            labelled[:, :-1] |= labels[:, 1:] != IGNORED
        return labelled

    def goes_straight_to_loss(self, body: nn.Module) -> bool:
        """Whether the model is only this body and an output head."""
        heads = head_layers(self.model)
        others = [child for child in self.model.children() if child not in heads and child is not body]
        return bool(heads) and all(body in child.children() for child in others)


class _Enclosing(threading.local):
    task: Task | None = None
    masks_seen = 0  # rises whenever a body is given a padding mask
    mixed_without_gradients = 0  # and this whenever a convolution or a scan runs without gradients


enclosing = _Enclosing()
