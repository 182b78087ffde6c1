"""A deferred tensor as the loss kernels take it: rows of logits, each with the whole vocabulary."""

from __future__ import annotations

import weakref
from collections.abc import Callable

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
from .recorded import RecordedLogits, needs_gradient
from .routes import INDIRECT, leads_to, require_unwatched
from .source import HeadNode, KnownStatistics, LogitsSource
from .steps import ROW_STAGES, SOFTMAX_STAGES, LogitsSummary, Stage

NO_FUSED_FORM = "the logits are reduced in a way that has no fused form"
VERIFIED_ROWS = 256
MOST_WAITING = 2  # Small losses may hold this many gradients of a head, as for a chosen and a rejected answer.
_with_gradients: weakref.WeakSet[Held] = weakref.WeakSet()  # the head calls that hold such a gradient


def first_columns(operands: Operands, width: int) -> Operands:
    """The operands, or their sinks, of the first `width` logits of each row."""

    def cut(tensor: Tensor | None, axis: int = 0) -> Tensor | None:
        return tensor if tensor is None or tensor.shape[axis] == width else tensor.narrow(axis, 0, width)

    if isinstance(operands, Dense):
        return Dense(cut(operands.logits, 1))
    return Head(cut(operands.bias), tuple(Term(term.hidden, cut(term.weight)) for term in operands.terms))


def sample_of(logits: Logits, sample: Tensor, sinks: Sinks | None = None) -> Logits:
    """These rows of `logits`, for verification. Each operand is a new leaf, which needs a gradient if it has a sink."""
    operands, rows = logits.operands, sample if logits.rows is None else logits.rows[sample]
    if isinstance(operands, Dense):
        operands = Dense(operands.logits[rows])
    else:
        operands = Head(operands.bias, tuple(Term(term.hidden[rows], term.weight) for term in operands.terms))
    pairs = zip(leaves_of(operands), leaves_of(sinks or emptied(operands)), strict=True)
    leaves = [x if x is None else x.detach().requires_grad_(sink is not None) for x, sink in pairs]
    return Logits(with_leaves(operands, leaves), logits.transform)


def may_save_gradients(source: LogitsSource, head: HeadNode | None, logits: int) -> bool:
    """Whether a loss of this many logits may compute its gradients in forward. Most small losses may not, because each
    would hold a gradient as large as the head, and a script may take one loss for each sample.

    Read the source's operands after calling this. A refusal copies the weight, which backward needs as it is now."""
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


class DeferredRows:
    """A deferred tensor as rows, each with the whole vocabulary."""

    def __init__(
        self, logits: RecordedLogits, summary: LogitsSummary | None, shape: torch.Size, stages: tuple[Stage, ...]
    ) -> None:
        if summary is None:
            raise Declined("the logits were written to through another view")
        if summary.stage not in stages:
            raise Declined(NO_FUSED_FORM)
        self.summary, self.shape, self.dtype, self.device = summary, shape, logits.dtype, logits.device
        self.positions = shape[: summary.axis] + shape[summary.axis + 1 :]
        self.trains = needs_gradient(logits)

    def require(self, dim: object, stages: tuple[Stage, ...] = ROW_STAGES) -> None:
        """Declines unless `dim` is the vocabulary and the tensor is at one of these stages."""
        if not self.summary.is_vocabulary(dim, len(self.shape)) or self.summary.stage not in stages:
            raise Declined(NO_FUSED_FORM)

    def is_index(self, index: Tensor) -> bool:
        return type(index) is Tensor and index.dtype in cross_entropy.INDEX_DTYPES and index.device == self.device

    def result_dtype(self, operation: Callable[[Tensor], Tensor], always: bool = False) -> torch.dtype:
        """Tries the operation, since autocast widens some reductions by rules that vary with device and release."""
        if not always and (self.dtype == torch.float32 or not _torch.is_any_autocast_enabled()):
            return self.dtype
        return operation(torch.zeros((1, 1), dtype=self.dtype, device=self.device)).dtype


class KernelRows(DeferredRows):
    """Rows that the softmax kernel can compute from their summary alone."""

    def __init__(self, logits: RecordedLogits) -> None:
        super().__init__(logits, logits.state.summary, logits.shape, SOFTMAX_STAGES)
        self.source, self.head, axis = logits.state.source, logits.state.head, self.summary.axis
        self.kept_shape = (*self.shape[:axis], 1, *self.shape[axis + 1 :])
        if self.trains:
            require_unwatched(self.source)
            if self.head is None or not leads_to(logits.grad_fn, self.head.node, bool(self.source.writes)):
                raise Declined(INDIRECT)
        self.offset: Tensor | None = None
        if (offset := self.summary.offset) is not None:
            self.offset, rows = offset.operand.current(self.trains).flatten().float(), offset.rows
            if (chosen := self.summary.rows) is not None:
                self.offset = self.offset[chosen.reshape(-1)]
                rows = chosen if rows is None else rows.reshape(-1)[chosen]
            self.summary = self.summary._replace(rows=rows, offset=None)

    def shaped(self, values: Tensor, keepdim: bool) -> Tensor:
        return values.view(self.kept_shape if keepdim else self.positions)

    def operands(self) -> tuple[Logits, Sinks]:
        """These rows, and where their gradients go. A bias that the script added is part of them."""
        summary, values = self.summary, self.source.operands
        sinks = self.head.sinks if self.trains and self.head else None
        sinks = emptied(values) if sinks is None else sinks  # type: ignore[assignment]
        assert sinks is not None
        if summary.width != self.source.shape[-1]:
            values, sinks = first_columns(values, summary.width), first_columns(sinks, summary.width)
        if summary.shift is not None and isinstance(values, Head) and isinstance(sinks, Head):
            tensor, value = summary.shift.current(self.trains).flatten(), summary.shift.value.flatten()
            bias = value if values.bias is None else values.bias + value
            values = values._replace(bias=bias.to(values.terms[0].hidden.dtype))
            if tensor.requires_grad:
                sinks = sinks._replace(bias=tensor if sinks.bias is None else sinks.bias + tensor)
        rows = None if summary.rows is None else summary.rows.reshape(-1).contiguous()
        return Logits(values, summary.transform, rows), sinks

    def statistics(self, targets: Tensor | None = None) -> Statistics:
        """Without targets, `picked` means nothing, and an earlier pass over the same rows will do."""
        in_graph = self.head.statistics if self.trains and self.head else None
        if targets is None:
            for known in self.source.statistics if in_graph is None else in_graph:
                if known.summary.has_same_logits(self.summary):
                    return known.statistics
            targets = torch.zeros(self.positions.numel(), dtype=torch.int64, device=self.device)
        self.verify(targets, LossOptions(reduction="none"))
        found = statistics.run(*self.operands(), targets.long().contiguous())
        if in_graph is not None:
            in_graph.append(KnownStatistics(self.summary, found))
        self.source.statistics.append(KnownStatistics(self.summary, map_record(Tensor.detach, found)))
        return found

    def verify(self, targets: Tensor, options: LossOptions) -> None:
        """Runs `LIGER_VERIFY`'s check on a sample of the labelled rows, whose dense logits fit in memory."""
        health = self.source.health
        if health.verified >= reporting.settings.verify:
            return
        (logits, sinks), targets = self.operands(), targets.to(self.device).long()
        labelled = ((targets >= 0) & (targets < logits.width) & (targets != options.ignore_index)).nonzero()[:, 0]
        sample = labelled[:: max(len(labelled) // VERIFIED_ROWS, 1)][:VERIFIED_ROWS]
        if not len(sample):
            return
        sampled = sample_of(logits, sample, sinks)

        def rebuilt(leaves: tuple[Tensor | None, ...]) -> Logits:
            return sampled._replace(operands=with_leaves(sampled.operands, leaves))

        def kernel(*leaves: Tensor | None) -> Tensor:
            part = rebuilt(leaves)
            return cross_entropy.run(part, part.operands, targets[sample], options)

        def stock(*leaves: Tensor | None) -> Tensor:
            return cross_entropy.reference(rebuilt(leaves), targets[sample], options)

        verify.check(health, kernel, stock, tuple(leaves_of(sampled.operands)))
