"""An input embedding whose weight is also the head's. Its lookup makes a sink for the head's gradient."""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import Tensor, nn

from liger_autopatch.core import _torch, runtime
from liger_autopatch.core.dispatch.attempt import attempt
from liger_autopatch.core.dispatch.children import is_unhooked
from liger_autopatch.core.dispatch.health import Health
from liger_autopatch.core.dispatch.scope import Args
from liger_autopatch.integrations.models import embeddings, stored_weight
from . import operation


def find_tied_table(model: nn.Module, heads: list[nn.Module]) -> nn.Embedding | None:
    table = embeddings(model, "input")
    if not isinstance(table, nn.Embedding) or (weight := stored_weight(table)) is None or not weight.requires_grad:
        return None
    # A forward hook, such as checkpointing adds, still sees the lookup's output. Other hooks may swap the weight.
    if _torch.has_pre_hooks(table) or _torch.has_node_hooks(table) or "forward" in vars(table):
        return None
    return table if any(stored_weight(head) is weight and is_unhooked(head) for head in heads) else None


def _look_up(table: nn.Embedding, ids: Tensor) -> tuple[Tensor, Tensor]:
    """The embeddings, and the sink that receives the head's gradient in the weight's place."""
    runtime.require_launchable(table.weight)
    embedded, sink = operation.run(ids, table.weight, table.padding_idx)
    return embedded, sink


def _stock(table: nn.Embedding, ids: Tensor) -> tuple[Tensor, Tensor]:
    """The reference for verification, which gives the sink a gradient as the head would. A sink's value is zero."""
    return nn.functional.embedding(ids, table.weight, table.padding_idx), table.weight - table.weight.detach()


class TiedLookup:
    """Replaces the first lookup in one call of a model, and keeps its sink for the head."""

    def __init__(self, health: Health, are_logits_small: Callable[[int, Tensor], bool]) -> None:
        self.health, self._are_logits_small = health, are_logits_small
        self._weight: Tensor | None = None
        self._sink: Tensor | None = None

    def look_up(self, args: Args) -> Tensor | None:
        table, ids = args
        is_simple = table.max_norm is None and not table.scale_grad_by_freq and not table.sparse
        if self._sink is not None or not is_simple or type(ids) is not Tensor or not torch.is_grad_enabled():
            return None
        if self._are_logits_small(ids.numel(), table.weight):  # The head will not be deferred.
            return None
        found = attempt(self.health, _look_up, _stock, args, counts=False)
        if found is None:
            return None
        embedded, self._sink = found
        self._weight = table.weight
        return embedded

    def sink_for(self, weight: Tensor) -> Tensor | None:
        """Where a deferred head with this weight should send its gradient, if not to the weight."""
        if weight is not self._weight or not torch.is_grad_enabled():
            return None
        self.health.count_kernel()
        return self._sink
