"""Finds out whether a deferred tensor's sum over the vocabulary is one that `divergence_kernel.py` computes.

The tensor's operations are replayed on polynomials in two softmaxes and their logarithms, so the spelling does not
matter. A coefficient is a number, or a tensor that has one for each row and needs no gradient.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import NamedTuple, TypeAlias, cast

import torch
from torch import Tensor

from liger_autopatch import reporting
from liger_autopatch.core import _torch
from liger_autopatch.core._torch import OpOverload
from liger_autopatch.core.autograd.records import emptied, with_leaves
from liger_autopatch.core.dispatch import verify
from liger_autopatch.core.dispatch.health import Health
from liger_autopatch.core.lazy import aten
from liger_autopatch.core.runtime import DTYPES
from liger_autopatch.core.trees import leaves_of
from liger_autopatch.ops.loss import divergence
from liger_autopatch.ops.loss.divergence_kernel import Divergence, Weights, stacked
from liger_autopatch.ops.loss.launchers import Logits, by_row
from liger_autopatch.ops.loss.softmax_kernel import Transform
from liger_autopatch.ops.loss.statistics import Sinks
from . import elementwise
from .chunked import ChunkedRows
from .operand import Operand
from .program import RowFinder
from .rows import VERIFIED_ROWS, first_columns, may_save_gradients, sample_of
from .source import LogitsSource
from .steps import LogitsStep, LogitsSummary, RowMap, Stage

Number: TypeAlias = float | Tensor


class _Side(NamedTuple):
    """One softmax."""

    source: LogitsSource
    rows: int  # the id of the tensor of row numbers
    transform: Transform
    trains: bool


class _Mixture:
    def __init__(self, log_shares: dict[_Side, Number]) -> None:
        self.log_shares = log_shares


class _Term(NamedTuple):
    """A probability times a logarithm. None stands for 1."""

    probability: _Side | None = None
    logarithm: _Side | _Mixture | None = None


Polynomial: TypeAlias = dict[_Term, Number]
_ONE = _Term()


class _NoDivergence(Exception):
    pass


def _add(a: Polynomial, b: Polynomial, alpha: float = 1) -> Polynomial:
    return a | {term: a.get(term, 0) + alpha * x for term, x in b.items()}


def _multiply(a: Polynomial, b: Polynomial) -> Polynomial:
    product: Polynomial = {}
    for (p, log), x in a.items():
        for (q, other_log), y in b.items():
            if (p and q) or (log and other_log):
                raise _NoDivergence
            product = _add(product, {_Term(p or q, log or other_log): x * y})
    return product


def _divide(a: Polynomial, b: Polynomial) -> Polynomial:
    if b.keys() != {_ONE} or (not isinstance(b[_ONE], Tensor) and not b[_ONE]):
        raise _NoDivergence
    return {term: x / b[_ONE] for term, x in a.items()}


def _shifted_logarithm(a: Polynomial) -> tuple[_Side | _Mixture, Number]:
    """`a` as a logarithm plus a constant."""
    terms = [term for term in a if term != _ONE]
    if len(terms) != 1 or terms[0].probability or isinstance(a[terms[0]], Tensor) or a[terms[0]] != 1:
        raise _NoDivergence
    assert terms[0].logarithm is not None
    return terms[0].logarithm, a.get(_ONE, 0)


def _exp(a: Polynomial) -> Polynomial:
    log, shift = _shifted_logarithm(a)
    if not isinstance(log, _Side) or isinstance(shift, Tensor) or shift:
        raise _NoDivergence
    return {_Term(log): 1}


class _PolynomialReader:
    def __init__(self, rows: ChunkedRows) -> None:
        self.tensor, self.finder = rows, RowFinder()
        self.rows: dict[_Side, Tensor | None] = {}
        self.mixtures: list[_Mixture] = []
        self._known: dict[tuple[int, int, bool], Polynomial] = {}

    def _rule(self, packet: object) -> Callable[..., Polynomial] | None:
        rules: dict[object, Callable[..., Polynomial]] = {
            aten.add: _add,
            aten.sub: lambda a, b, alpha=1: _add(a, b, -alpha),
            aten.rsub: lambda a, b, alpha=1: _add(b, a, -alpha),
            aten.neg: lambda a: _add({}, a, -1),
            aten.mul: _multiply,
            aten.div: _divide,
            aten.exp: _exp,
            aten.log: self._log,
            aten.xlogy: lambda a, b: _multiply(a, self._log(b)),
            aten.logaddexp: self._logaddexp,
        }
        return rules.get(packet)

    def _logaddexp(self, *logs: Polynomial) -> Polynomial:
        return self._mix([_shifted_logarithm(log) for log in logs])

    def _mix(self, parts: list[tuple[_Side | _Mixture, Number]]) -> Polynomial:
        shares = {side: share for side, share in parts if isinstance(side, _Side)}
        if len(shares) != 2 or len(parts) != 2:
            raise _NoDivergence
        is_plain = not any(isinstance(share, Tensor) for share in shares.values())
        for known in self.mixtures:
            if all(
                known.log_shares.get(side) is x or (is_plain and known.log_shares.get(side) == x)
                for side, x in shares.items()
            ):
                return {_Term(None, known): 1}
        self.mixtures.append(_Mixture(shares))
        return {_Term(None, self.mixtures[-1]): 1}

    def _log(self, a: Polynomial) -> Polynomial:
        parts: list[tuple[_Side | _Mixture, Number]] = []
        for (side, log), x in a.items():
            if side is None or log is not None or isinstance(x, Tensor) or not 0 < x < math.inf:
                raise _NoDivergence
            parts.append((side, math.log(x)))
        if len(parts) != 1:
            return self._mix(parts)
        return {_Term(None, parts[0][0]): 1, **({_ONE: parts[0][1]} if parts[0][1] else {})}

    def _softmax(self, step: LogitsStep, summary: LogitsSummary, rows: Tensor | None, flows: bool) -> Polynomial:
        while step.inputs:
            step = step.inputs[0]
        source = self.tensor.sources[step]
        side = _Side(source, id(rows), summary.transform, flows and source.trains)
        terms = {
            Stage.PROBABILITIES: _Term(side),
            Stage.LOG_PROBABILITIES: _Term(None, side),
            Stage.WEIGHTED_LOG_PROBABILITIES: _Term(side, side),
        }
        if summary.stage not in terms or summary.shift or summary.offset:
            raise _NoDivergence
        self.rows[side] = rows
        return {terms[summary.stage]: summary.factor}

    def _constant(self, operand: Operand, rows: Tensor | None, flows: bool) -> Polynomial:
        matrix = operand.as_matrix(trains=False)
        if (flows and operand.tensor is not None) or matrix.shape[1:] not in ((), (1,)):
            raise _NoDivergence
        values = matrix.reshape(()) if matrix.numel() == 1 else matrix[:, 0] if rows is None else matrix[rows, 0]
        return {_ONE: values.float() if values.device == self.tensor.device else values.item()}

    def _call(self, step: LogitsStep, rows: Tensor | None, flows: bool) -> Polynomial:
        op, first = cast(OpOverload, getattr(step.op, "__wrapped__", step.op)), step.args[0]
        if op is _torch.aten_to_copy and step.layout is not None and step.layout.dtype in DTYPES:
            return self.read(first, rows, flows)
        if op is aten.logsumexp.default:  # Its argument is a stack.
            return self._logaddexp(*[self.read(arg, rows, flows and first.flows) for arg in first.value.base.args])
        name = getattr(op, "overloadpacket", None)
        rule = self._rule(getattr(aten, name.__name__[:-1]) if name and elementwise.is_in_place(op) else name)
        if rule is None or step.kwargs.keys() - {"alpha"} or len(step.args) > 2:
            raise _NoDivergence
        return rule(*[self.read(arg, rows, flows) for arg in step.args], **step.kwargs)

    def read(self, value: object, rows: Tensor | None, flows: bool) -> Polynomial:
        if isinstance(value, RowMap):
            return self.read(value.value, self.finder.within(value.rows, rows), flows and value.flows)
        if isinstance(value, Operand):
            return self._constant(value, rows, flows)
        if isinstance(value, (int, float)):
            return {_ONE: value}
        if not isinstance(value, LogitsStep) or value.summary is None:
            raise _NoDivergence
        if value.summary.stage is not Stage.OTHER:
            return self._softmax(value, value.summary, rows, flows)
        if (key := (id(value.base), id(rows), flows)) not in self._known:
            self._known[key] = self._call(value.base, rows, flows)
        return self._known[key]


def _recognise(rows: ChunkedRows) -> tuple[Divergence, _Side]:
    reader, width = _PolynomialReader(rows), rows.summary.width
    found = reader.read(rows.step, reader.finder.within(rows.summary.rows, None), rows.trains)
    sides = sorted(reader.rows, key=lambda side: not side.trains)
    if len(sides) != 2 or sides[1].trains or reader.mixtures[1:] or not all(p and log for p, log in found):
        raise _NoDivergence
    # In fp16 small probabilities vanish, so that stock's result depends on the spelling.
    if any(by_row(side.source.operands).dtype == torch.float16 for side in sides):
        raise _NoDivergence
    mixture = reader.mixtures[0] if reader.mixtures else None
    weights = Weights(
        *[found.get(_Term(p, log), 0) for p in sides for log in (*sides, mixture)],
        *[mixture.log_shares[side] if mixture else 0 for side in sides],
    )
    student, teacher = (
        Logits(first_columns(side.source.operands, width), side.transform, reader.rows[side]) for side in sides
    )
    matrix, length = stacked(weights, rows.device), rows.positions.numel()
    return Divergence(student, teacher, matrix, mixture is not None, length, weights.is_forward), sides[0]


def _verify(health: Health, job: Divergence, sinks: Sinks) -> None:
    """Runs `LIGER_VERIFY`'s check on a sample of the rows, whose dense logits fit in memory."""
    sample = torch.arange(job.length, device=job.weights.device)[:: max(job.length // VERIFIED_ROWS, 1)][:VERIFIED_ROWS]
    student, teacher = sample_of(job.student, sample, sinks), sample_of(job.teacher, sample)
    weights = job.weights[sample] if len(job.weights) > 1 else job.weights
    operands = student.operands, teacher.operands

    def sampled(*leaves: Tensor | None) -> Divergence:
        own, others = with_leaves(operands, leaves)
        p, q = student._replace(operands=own), teacher._replace(operands=others)
        return job._replace(student=p, teacher=q, weights=weights, length=len(sample))

    def kernel(*leaves: Tensor | None) -> Tensor:
        part = sampled(*leaves)
        return divergence.run(part, part.student.operands, is_total=False)

    verify.check(health, kernel, lambda *xs: divergence.reference(sampled(*xs)), tuple(leaves_of(operands)))


def sums(rows: ChunkedRows, is_total: bool) -> Tensor | None:
    """Each row's sum in fp32, or their total. None if the kernel does not compute this tensor."""
    health = rows.logits.state.distillation
    if health is None or rows.summary.stage is not Stage.OTHER or rows.dtype not in DTYPES:
        return None
    rows.trained_sources()
    try:
        job, side = _recognise(rows)
    except _NoDivergence:
        return None
    head = rows.heads[side.source] if side.trains else None
    sinks = emptied(job.student.operands)
    if head is not None and head.sinks is not None:
        sinks = first_columns(head.sinks, rows.summary.width)
    if health.verified < reporting.settings.verify:
        _verify(health, job, sinks)
    is_early = is_total and may_save_gradients(side.source, head, rows.shape.numel())
    # `may_save_gradients` may just have replaced the student's weight with a copy.
    job = job._replace(student=job.student._replace(operands=first_columns(side.source.operands, rows.summary.width)))
    return divergence.run(job, sinks, is_total, is_deferred=True, is_early=is_early)
