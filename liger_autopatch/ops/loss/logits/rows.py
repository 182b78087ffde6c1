"""A deferred tensor as the loss kernels take it: rows of logits, each with the whole vocabulary."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from liger_autopatch import reporting
from liger_autopatch.core import _torch, recompute
from liger_autopatch.core.autograd.records import emptied, map_record, with_leaves
from liger_autopatch.core.dispatch import verify
from liger_autopatch.core.runtime import Declined
from liger_autopatch.core.trees import leaves_of
from liger_autopatch.ops.loss import cross_entropy, statistics
from liger_autopatch.ops.loss.cross_entropy import LossOptions
from liger_autopatch.ops.loss.launchers import Dense, Head, Logits, Operands, Term
from liger_autopatch.ops.loss.softmax_kernel import Statistics
from liger_autopatch.ops.loss.statistics import Sinks
from .held import Held
from .recipe import NO_FUSED_FORM, NO_RECIPE, SOFTMAX_STAGES, Recipe, Stage
from .routes import INDIRECT, leads_to, require_unwatched
from .source import HeadNode, KnownStatistics, Source

if TYPE_CHECKING:
    from .chunked import Chunked
    from .tensor import DeferredLogits

VERIFIED_ROWS = 256
MOST_WAITING = 2  # gradients of a head for small losses, as of a chosen and a rejected answer
_with_gradients: weakref.WeakSet[Held] = weakref.WeakSet()  # the calls that have formed those


def first_columns(operands: Operands, width: int) -> Operands:
    """The operands, or their sinks, of the first `width` logits of each row."""

    def cut(tensor: Tensor | None, axis: int = 0) -> Tensor | None:
        return tensor if tensor is None or tensor.shape[axis] == width else tensor.narrow(axis, 0, width)

    if isinstance(operands, Dense):
        return Dense(cut(operands.logits, 1))
    return Head(cut(operands.bias), tuple(Term(term.hidden, cut(term.weight)) for term in operands.terms))


def chosen_rows(operands: Operands[Tensor], rows: Tensor) -> Operands[Tensor]:
    if isinstance(operands, Dense):
        return Dense(operands.logits[rows])
    return Head(operands.bias, tuple(Term(term.hidden[rows], term.weight) for term in operands.terms))


def result_dtype(rows: Rows | Chunked, operation: Callable[[Tensor], Tensor], always: bool = False) -> torch.dtype:
    """Autocast widens some reductions, by rules that differ between devices and releases."""
    if not always and (rows.dtype == torch.float32 or not _torch.is_any_autocast_enabled()):
        return rows.dtype
    return operation(torch.zeros((1, 1), dtype=rows.dtype, device=rows.device)).dtype


def may_save_gradients(source: Source, head: HeadNode | None, logits: int) -> bool:
    """Whether a loss of this many logits may form its gradients in forward. The head's is as large as the head, and a
    script may take a loss for each sample, or of each of many calls. So most small ones may not.

    Read the source's operands after this: backward will need the weight as it is now, which a refusal copies."""
    operands, sinks = source.operands, head and head.sinks
    if head is None or not isinstance(operands, Head) or not isinstance(sinks, Head) or sinks.terms[0].weight is None:
        return True
    source.losses += 1
    if 4 * logits >= operands.terms[0].weight.nbytes:
        return True
    has_room = sum([not held.is_released for held in _with_gradients]) < MOST_WAITING
    if not recompute.decide(may_save_gradients, source.losses == 1 and has_room):
        source.copy_weight()
        return False
    if head.held is not None and (held := head.held()) is not None:
        _with_gradients.add(held)
    return True


class Rows:
    def __init__(self, logits: DeferredLogits) -> None:
        if logits.state.recipe is None:
            raise Declined(NO_RECIPE)
        if logits.state.recipe.stage not in SOFTMAX_STAGES:
            raise Declined(NO_FUSED_FORM)
        self.source, self.head = logits.state.source, logits.state.head
        self.recipe: Recipe = logits.state.recipe
        self.shape, self.dtype, self.device = logits.shape, logits.dtype, logits.device
        axis = self.recipe.axis
        self.positions = self.shape[:axis] + self.shape[axis + 1 :]
        self.kept_shape = (*self.shape[:axis], 1, *self.shape[axis + 1 :])
        self.trains = logits.requires_grad and torch.is_grad_enabled()
        if self.trains:
            self._require_direct_gradient(logits)
        self.offset: Tensor | None = None
        if (offset := self.recipe.offset) is not None:
            self.offset, rows = offset.operand.current(self.trains).flatten().float(), offset.rows
            if (chosen := self.recipe.rows) is not None:
                self.offset = self.offset[chosen.reshape(-1)]
                rows = chosen if rows is None else rows.reshape(-1)[chosen]
            self.recipe = self.recipe._replace(rows=rows, offset=None)

    def _require_direct_gradient(self, logits: Tensor) -> None:
        require_unwatched(self.source)
        if self.head is None or not leads_to(logits.grad_fn, self.head.node, bool(self.source.writes)):
            raise Declined(INDIRECT)

    def require(self, dim: object, *stages: Stage) -> None:
        if not self.recipe.is_vocabulary(dim, len(self.shape)) or self.recipe.stage not in stages:
            raise Declined(NO_FUSED_FORM)

    def may_save_gradients(self) -> bool:
        return may_save_gradients(self.source, self.head if self.trains else None, self.shape.numel())

    def shaped(self, values: Tensor, keepdim: bool) -> Tensor:
        return values.view(self.kept_shape if keepdim else self.positions)

    def operands(self) -> tuple[Logits, Sinks]:
        """These rows, and where their gradients go. A bias that the script added is part of them."""
        recipe, values = self.recipe, self.source.operands
        sinks = self.head.sinks if self.trains and self.head else None
        sinks = emptied(values) if sinks is None else sinks  # type: ignore[assignment]
        assert sinks is not None
        if recipe.width != self.source.shape[-1]:
            values, sinks = first_columns(values, recipe.width), first_columns(sinks, recipe.width)
        if recipe.shift is not None and isinstance(values, Head) and isinstance(sinks, Head):
            tensor, value = recipe.shift.current(self.trains).flatten(), recipe.shift.value.flatten()
            bias = value if values.bias is None else values.bias + value
            values = values._replace(bias=bias.to(values.terms[0].hidden.dtype))
            if tensor.requires_grad:
                sinks = sinks._replace(bias=tensor if sinks.bias is None else sinks.bias + tensor)
        rows = None if recipe.rows is None else recipe.rows.reshape(-1).contiguous()
        return Logits(values, recipe.transform, rows), sinks

    def statistics(self, targets: Tensor | None = None) -> Statistics:
        """Without targets, `picked` means nothing, and an earlier pass over the same rows will do."""
        in_graph = self.head.statistics if self.trains and self.head else None
        if targets is None:
            for known in self.source.statistics if in_graph is None else in_graph:
                if known.recipe.has_same_logits(self.recipe):
                    return known.statistics
            targets = torch.zeros(self.positions.numel(), dtype=torch.int64, device=self.device)
        self.verify(targets, LossOptions(reduction="none"))
        found = statistics.run(*self.operands(), targets.long().contiguous())
        if in_graph is not None:
            in_graph.append(KnownStatistics(self.recipe, found))
        self.source.statistics.append(KnownStatistics(self.recipe, map_record(Tensor.detach, found)))
        return found

    def excess(self, found: Statistics) -> Tensor:
        """What the log-probabilities exceed the true ones by, in each row."""
        return torch.zeros_like(found.peak) if self.offset is None else (found.peak - self.offset) + found.log_sum

    def verify(self, targets: Tensor, options: LossOptions) -> None:
        """For `LIGER_VERIFY`, on a sample of the labelled rows, whose dense logits fit in memory."""
        health = self.source.health
        if health.verified >= reporting.settings.verify:
            return
        (logits, sinks), targets = self.operands(), targets.to(self.device).long()
        labelled = ((targets >= 0) & (targets < logits.width) & (targets != options.ignore_index)).nonzero()[:, 0]
        sample = labelled[:: max(len(labelled) // VERIFIED_ROWS, 1)][:VERIFIED_ROWS]
        if not len(sample):
            return
        sampled = chosen_rows(logits.operands, sample if logits.rows is None else logits.rows[sample])
        pairs = zip(leaves_of(sampled), leaves_of(sinks), strict=True)
        leaves = tuple(x if x is None else x.detach().requires_grad_(sink is not None) for x, sink in pairs)

        def kernel(*leaves: Tensor | None) -> Tensor:
            operands = with_leaves(sampled, leaves)
            return cross_entropy.run(Logits(operands, logits.transform), operands, targets[sample], options)

        def stock(*leaves: Tensor | None) -> Tensor:
            operands = with_leaves(sampled, leaves)
            return cross_entropy.reference(Logits(operands, logits.transform), targets[sample], options)

        verify.check(health, kernel, stock, leaves)
