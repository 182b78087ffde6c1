"""A deferred tensor as the loss kernels take it: rows of logits, each with the whole vocabulary."""

from __future__ import annotations

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from .. import reporting
from ..dispatch import verify
from ..kernels import logit_chunks, losses
from ..kernels.logit_chunks import Logits
from ..kernels.losses import LossOptions
from ..kernels.runtime import Declined
from ..kernels.softmax_rows import Statistics
from .recipe import Operand, Recipe, Stage
from .routes import leads_to
from .source import Source, checkpointed_region

VERIFIED_ROWS = 256


class Rows:
    def __init__(self, logits: Any) -> None:
        self.source: Source = logits.cell.source
        self.recipe: Recipe = logits.cell.recipe
        self.graph = logits.cell.graph
        if self.recipe is None:
            raise Declined("the logits were written to through another view")
        self.shape, self.dtype, self.device = logits.shape, logits.dtype, logits.device
        axis = self.recipe.axis
        self.positions = self.shape[:axis] + self.shape[axis + 1 :]
        self.kept_shape = (*self.shape[:axis], 1, *self.shape[axis + 1 :])
        self.trains = logits.requires_grad and torch.is_grad_enabled()
        if self.trains:
            self._require_direct_gradient(logits)
        self.offset: Tensor | None = None
        if (offset := self.recipe.offset) is not None:
            self.offset, rows = self._current(offset.operand).float(), offset.rows
            if (chosen := self.recipe.rows) is not None:
                self.offset = self.offset[chosen.reshape(-1)]
                rows = chosen if rows is None else rows.reshape(-1)[chosen]
            self.recipe = self.recipe._replace(rows=rows, offset=None)

    def _require_direct_gradient(self, logits: Tensor) -> None:
        if self.source.watchers.any:
            raise Declined("the gradient of the logits themselves is wanted")
        if self.graph is None or not leads_to(logits.grad_fn, self.graph.node, bool(self.source.writes)):
            raise Declined("a backward hook or a custom autograd function stands between the head and the loss")
        if (region := checkpointed_region()) is not None and id(region) != self.source.region:
            raise Declined("the loss is checkpointed apart from the head")

    def _current(self, operand: Operand) -> Tensor:
        """Flattened, and joined to the graph if it needs a gradient."""
        if not self.trains or operand.version is None:
            return operand.value.flatten()
        if operand.tensor._version != operand.version:
            raise Declined("a tensor was changed in place after it was added to the logits")
        return operand.tensor.flatten().clone()

    def require(self, dim: Any, *stages: Stage) -> None:
        dims = list(dim) if isinstance(dim, (tuple, list)) else [dim]
        axes = (self.recipe.axis, self.recipe.axis - len(self.shape))
        is_vocabulary = len(dims) == 1 and type(dims[0]) is int and dims[0] in axes
        if not is_vocabulary or self.recipe.stage not in stages:
            raise Declined("the logits are reduced in a way that has no fused form")

    def shaped(self, values: Tensor, keepdim: bool) -> Tensor:
        return values.view(self.kept_shape if keepdim else self.positions)

    def operands(self, shifted: bool = True) -> Logits:
        recipe = self.recipe
        values = list(self.source.values)
        ports: list[Any] = list(self.graph.ports) if self.trains else [None] * len(values)
        if recipe.width != self.source.shape[-1]:
            for group in (values, ports):
                for index in range(0, len(group), 2):
                    if group[index] is not None:
                        group[index] = group[index].narrow(int(len(group) == 1), 0, recipe.width)
        if recipe.shift is not None and shifted:
            tensor, value = self._current(recipe.shift), recipe.shift.value.flatten()
            values[0] = (value if values[0] is None else values[0] + value).to(values[1].dtype)
            if tensor.requires_grad:
                ports[0] = tensor if ports[0] is None else ports[0] + tensor
        rows = None if recipe.rows is None else recipe.rows.reshape(-1).contiguous()
        return Logits(tuple(values), tuple(ports), recipe.transform, rows)

    def statistics(self, targets: Tensor | None = None) -> Statistics:
        """Without targets, `picked` means nothing, and an earlier pass over the same rows will do."""
        if targets is None:
            for recipe, found in (self.graph if self.trains else self.source).statistics:
                if recipe.has_same_logits(self.recipe):
                    return found
            targets = torch.zeros(self.positions.numel(), dtype=torch.int64, device=self.device)
        self.verify(targets, LossOptions(reduction="none"))
        found = losses.statistics(self.operands(), targets.long().contiguous())
        if self.trains:
            self.graph.statistics.append((self.recipe, found))
        self.source.statistics.append((self.recipe, Statistics(*(column.detach() for column in found))))
        return found

    def excess(self, found: Statistics) -> Tensor:
        """What the log-probabilities exceed the true ones by, in each row."""
        return torch.zeros_like(found.peak) if self.offset is None else (found.peak - self.offset) + found.log_sum

    def verify(self, targets: Tensor, options: LossOptions) -> None:
        """For `LIGER_VERIFY`, on a sample of the labelled rows, whose dense logits fit in memory."""
        entry = self.source.entry
        if entry.verified_calls >= reporting.settings.verify:
            return
        logits, targets = self.operands(), targets.to(self.device).long()
        labelled = ((targets >= 0) & (targets < logits.width) & (targets != options.ignore_index)).nonzero()[:, 0]
        sample = labelled[:: max(len(labelled) // VERIFIED_ROWS, 1)][:VERIFIED_ROWS]
        rows, targets = sample if logits.rows is None else logits.rows[sample], targets[sample]
        values = [
            value
            if value is None
            else (value[rows] if index % 2 or logits.is_dense else value).detach().requires_grad_(port is not None)
            for index, (value, port) in enumerate(zip(logits.values, logits.ports, strict=True))
        ]

        def kernel(*values: Any) -> Tensor:
            return losses.run(Logits(values, values, logits.transform), targets, options)

        def stock(*values: Any) -> Tensor:
            z = logit_chunks.reference(Logits(values, values, logits.transform))
            weight = None if options.weight is None else options.weight.to(z.dtype)
            return F.cross_entropy(z, targets, **options._replace(weight=weight)._asdict())

        if len(sample):
            verify.check(entry, kernel, stock, tuple(values))
