"""Reduces any deferred tensor by running stock's own operations on a few rows at a time.

Nothing as large as the logits is kept: backward computes each chunk again. The fused kernels are faster where they
apply, and this handles the rest.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import Tensor

from liger_autopatch.core import _torch
from liger_autopatch.core.autograd.adapter import SECOND_BACKWARD
from liger_autopatch.core.autograd.records import Gradient, Need, map_record, need_of
from liger_autopatch.core.runtime import Declined
from liger_autopatch.core.trees import leaves_of
from liger_autopatch.ops.loss import launchers
from liger_autopatch.ops.loss.launchers import Chunk, Head
from .held import Held
from .operand import Operand
from .program import RowProgram
from .recorded import RecordedLogits
from .routes import require_plain_graph
from .rows import NO_FUSED_FORM, DeferredRows
from .source import LogitsSource
from .steps import ROW_STAGES, LogitsStep

# It takes some rows of the tensor, and the same rows of each extra argument. Only its first result has a gradient.
Reduce: TypeAlias = Callable[..., Sequence[Tensor]]


class _HeadInput(NamedTuple):
    held: Held
    rows: Tensor | None
    needs: Head[Need] | None  # None if it gets no gradient

    @property
    def head(self) -> Head[Tensor]:
        operands = self.held.operands()
        assert isinstance(operands, Head)
        return operands


class _OperandInput(NamedTuple):
    matrix: Tensor
    rows: Tensor | None
    trains: bool

    def rows_in(self, span: slice) -> Tensor | slice | None:
        """The index of these rows in the matrix, or None if one row is broadcast to all."""
        if self.matrix.ndim == 0 or len(self.matrix) == 1:
            return None
        return span if self.rows is None else self.rows[span]


class _Job(NamedTuple):
    program: RowProgram
    heads: dict[int, _HeadInput]  # by their numbers in the program
    given: dict[int, _OperandInput]
    length: int  # the number of rows
    width: int
    reduce: Reduce
    extras: Sequence[Tensor]

    def spans(self) -> list[slice]:
        itemsize = sum(launchers.by_row(each.head).element_size() for each in self.heads.values())
        return launchers.spans(self.length, self.width, itemsize)

    def chunks(self) -> Iterator[dict[int, Chunk]]:
        streams = [launchers.chunks(each.head, each.rows, self.spans()) for each in self.heads.values()]
        return (dict(zip(self.heads, chunks, strict=True)) for chunks in zip(*streams, strict=True))

    def parts(self, chunks: dict[int, Chunk]) -> Iterator[tuple[slice, dict[int, Tensor]]]:
        """Splits a chunk into spans whose fp32 intermediates are about as large as it, and yields their inputs."""
        whole = next(iter(chunks.values())).span
        size = max(launchers.CHUNK_BYTES // (4 * self.width * (len(self.program) + 2)), 1)
        for start in range(whole.start, whole.stop, size):
            span = slice(start, min(start + size, whole.stop))
            inputs = {at: chunk.logits[start - whole.start : span.stop - whole.start] for at, chunk in chunks.items()}
            for at, each in self.given.items():
                inputs[at] = each.matrix if (index := each.rows_in(span)) is None else each.matrix[index]
            yield span, inputs

    def run(self, span: slice, inputs: dict[int, Tensor]) -> Sequence[Tensor]:
        return self.reduce(self.program.run(inputs), *[extra[span] for extra in self.extras])


def _results(job: _Job) -> list[Tensor]:
    results: list[Tensor] = []
    for chunks in job.chunks():
        for span, inputs in job.parts(chunks):
            found = job.run(span, inputs)
            results = results or [part.new_empty((job.length, *part.shape[1:])) for part in found]
            for result, part in zip(results, found, strict=True):
                result[span] = part
    return results


def _gradients(job: _Job, grad: Tensor) -> list[Gradient]:
    """The gradients of the leaves of each head that trains, then of each operand that does."""
    of_heads = {
        at: launchers.head_gradients(each.head, each.rows, job.spans(), each.needs)
        for at, each in job.heads.items()
        if each.needs is not None
    }
    of_given = {
        at: torch.zeros_like(each.matrix, dtype=torch.promote_types(each.matrix.dtype, torch.float32))
        for at, each in job.given.items()
        if each.trains
    }
    for chunks in job.chunks():
        for span, inputs in job.parts(chunks):
            leaves = {at: inputs[at].detach().requires_grad_() for at in (*of_heads, *of_given)}
            # The script's saved-tensor hooks are not for this graph, which lasts no longer than the call.
            with torch.enable_grad(), torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda x: x):
                result = job.run(span, inputs | leaves)[0]
            found = torch.autograd.grad(result, list(leaves.values()), grad[span], materialize_grads=True)
            for at, part in zip(leaves, found, strict=True):
                if at in of_heads:
                    inputs[at].copy_(part)
                elif isinstance(index := job.given[at].rows_in(span), Tensor):
                    of_given[at].index_add_(0, index, part.to(of_given[at].dtype))
                else:
                    of_given[at][... if index is None else index] += part
        for at, grads in of_heads.items():
            launchers.add_gradients(chunks[at], job.heads[at].rows, grads)
    return [*[leaf for grads in of_heads.values() for leaf in leaves_of(grads)], *of_given.values()]


class _InChunks(torch.autograd.Function):
    """A second derivative never comes this way: `routes.through_switch` sends it through the real logits."""

    @staticmethod
    def forward(ctx: Any, job: _Job, *targets: Tensor | None) -> tuple[Tensor, ...]:
        ctx.job, ctx.count = job, len(targets)
        ctx.set_materialize_grads(False)
        results = _results(job)
        ctx.mark_non_differentiable(*results[1:])
        return tuple(results)

    @staticmethod
    def backward(ctx: Any, grad: Gradient, *_: Gradient) -> tuple[Gradient, ...]:
        if grad is not None and ctx.job is None:
            raise RuntimeError(SECOND_BACKWARD)
        with _torch.disable_autocast():
            found = [None] * ctx.count if grad is None else _gradients(ctx.job, grad)
        if not _torch.is_graph_kept():
            ctx.job = None
        return None, *found


class ChunkedRows(DeferredRows):
    """Rows that are computed a chunk at a time, by replaying their steps."""

    def __init__(self, logits: RecordedLogits, step: LogitsStep | None = None, shape: torch.Size | None = None) -> None:
        """If `logits` is a few columns, `step` and `shape` are those of the tensor that they were taken from."""
        super().__init__(logits, (step or logits.state).summary, logits.shape if shape is None else shape, ROW_STAGES)
        if not logits.state.source.has_head:
            raise Declined(NO_FUSED_FORM)
        self.logits, self.step, self.heads = logits, step or logits.state.step, logits.state.heads
        self.program = RowProgram(self.step, self.summary.rows)
        self.sources = {source.root: source for source in self.heads}

    def shaped(self, values: Tensor, keepdim: bool = True) -> Tensor:
        """Reshapes (rows,) or (rows, columns) to the positions, with the columns where the vocabulary was."""
        values = values.view(*self.positions, -1).movedim(-1, self.summary.axis)
        return values.contiguous() if keepdim else values.squeeze(self.summary.axis)

    def trained_sources(self) -> list[LogitsSource]:
        """The sources that get a gradient. Declines if autograd would send it any other way."""
        if not self.trains:
            return []
        inputs = [self.program.inputs[at].value for at in self.program.differentiated]
        operands = [x.tensor for x in inputs if isinstance(x, Operand) and x.tensor is not None]
        trained = [source for root, source in self.sources.items() if root in inputs and source.trains]
        require_plain_graph(self.logits, trained, operands)
        for source in self.heads:
            if source not in trained:  # Stock's backward never reads this weight, so the script may change it.
                source.copy_weight()
        return trained

    def run(self, reduce: Reduce, *extras: Tensor, is_constant: bool = False) -> Sequence[Tensor]:
        """The results for all rows. `extras` have a row for each, and are the caller's own copies."""
        trains = self.trains and not is_constant
        trained = self.trained_sources() if trains else []
        heads: dict[int, _HeadInput] = {}
        given: dict[int, _OperandInput] = {}
        sinks: list[Tensor | None] = []
        operands: list[Tensor] = []
        for at, (value, rows, _) in self.program.inputs.items():
            is_reached = trains and at in self.program.differentiated
            if isinstance(value, Operand):
                matrix = value.as_matrix(is_reached)
                given[at] = _OperandInput(matrix.detach(), rows, matrix.requires_grad)
                operands += [matrix] * matrix.requires_grad
                continue
            source, needs = self.sources[value], None
            if is_reached and source in trained:
                node = self.heads[source]
                assert node is not None and isinstance(node.sinks, Head)
                needs = map_record(need_of, node.sinks)
                sinks += leaves_of(node.sinks)
            heads[at] = _HeadInput(source.hold(()), rows, needs)  # type: ignore[arg-type]
        width = max(source.shape[-1] for source in self.heads)
        job = _Job(self.program, heads, given, self.positions.numel(), width, reduce, extras)
        with _torch.disable_autocast():
            return _InChunks.apply(job, *sinks, *operands)
