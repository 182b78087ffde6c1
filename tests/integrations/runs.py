"""Runs a training job on stock code and on the kernels, and compares the two.

A job is a function that builds its own model, trains it, and returns named tensors.
"""

import os
from dataclasses import dataclass
from unittest import mock

import torch

import liger_autopatch as la
from liger_autopatch.ops.loss.logits.source import LogitsSource
from tests.support.activation import activate_afresh
from tests.support.compare import kernel_calls, pooled_differences, structural_difference

LOSS, LOGPROBS = "fused_linear_cross_entropy", "fused_logprobs"
BODY = frozenset({"rms_norm", "rope", "swiglu"})
# In fp32, relative to each tensor's norm. A wrong scale or a missing token is off by 1e-2 or more.
TOLERANCE = 1e-4


@dataclass
class Comparison:
    stock: dict
    ours: dict
    report: dict
    full_logits: list  # why deferred logits were computed in full, each time

    def rows(self, kernel):
        return [row for row in self.report["symbols"] if row["kernel"] == kernel]

    def reasons(self, kernel):
        return " | ".join(row["reason"] for row in self.rows(kernel) if row["reason"])

    def assert_ran(self, *kernels):
        """Each of these ran, and on every call."""
        __tracebackhide__ = True
        calls = kernel_calls(self.report)
        for kernel in kernels:
            assert calls[kernel], f"{kernel} never ran ({self.reasons(kernel)}); these did: {dict(calls)}"
            fallbacks = sum(row["stock_calls"] for row in self.rows(kernel))
            assert not fallbacks, f"{kernel} left {fallbacks} calls to stock: {self.reasons(kernel)}"

    def assert_fused(self, kernel=LOSS):
        __tracebackhide__ = True
        self.assert_ran(kernel)
        assert not self.full_logits, f"the full logits were computed for {self.full_logits}"

    def assert_skipped_padding(self):
        __tracebackhide__ = True
        assert sum(row["skipped_tokens"] for row in self.rows("unpad")), f"padding was kept: {self.reasons('unpad')}"
        assert kernel_calls(self.report)["attention"]
        assert self.reasons("attention") in ("", "SDPA is faster where there is no mask")  # a batch of equal rows

    def assert_same(self):
        __tracebackhide__ = True
        assert self.ours.keys() == self.stock.keys()
        assert any(name.startswith("change of") and value.any() for name, value in self.stock.items()), "no training"
        problems = {name: _difference(self.ours[name], value) for name, value in self.stock.items()}
        assert not any(problems.values()), "\n".join(f"{name}: {text}" for name, text in problems.items() if text)


def _difference(ours, stock):
    if problem := structural_difference(ours, stock):
        return problem
    ours, stock = ours.double().nan_to_num(), stock.double().nan_to_num()
    error, size = (ours - stock).norm(), stock.norm()
    return None if error <= TOLERANCE * size else f"off by {error:.2e} in {size:.2e}"


def _seeded(job):
    torch.manual_seed(0)
    with mock.patch.dict(os.environ):  # Trainer hands some settings to accelerate there
        return {name: torch.as_tensor(value).detach().cpu() for name, value in job().items()}


def compare_active(job, stock=None):
    """Compares with stock in a process whose kernels are on already."""
    if stock is None:
        with la.disabled():
            stock = _seeded(job)
    readers, materialize = [], LogitsSource.materialize

    def counted(source, reader):
        if source.has_head and not source.is_dense:
            readers.append(reader)
        materialize(source, reader)

    with mock.patch.object(LogitsSource, "materialize", counted):
        ours = _seeded(job)
    return Comparison(stock, ours, la.report().as_dict(), readers)


def compare(job, kernels="all"):
    la.deactivate()
    stock = _seeded(job)
    activate_afresh(kernels)
    return compare_active(job, stock)


def pooled(results):
    """All changes of weights as one vector: in half precision a short one's error is mostly chance."""
    changes = [value.flatten() for name, value in results.items() if name.startswith("change of")]
    others = {name: value for name, value in results.items() if not name.startswith("change of")}
    return others | {"change of weights": torch.cat(changes)}


def compare_in_half_precision(job, dtype, trials=16):
    """Holds `job(dtype, seed)` to the accuracy rule, with stock's `job(torch.float32, seed)` as the reference."""
    comparisons = []

    def trial(seed):
        la.deactivate()
        reference = _seeded(lambda: job(torch.float32, seed))
        comparisons.append(compare(lambda: job(dtype, seed)))
        return pooled(comparisons[-1].ours), pooled(comparisons[-1].stock), pooled(reference)

    assert pooled_differences(map(trial, range(trials))) == {}
    return comparisons[0]
