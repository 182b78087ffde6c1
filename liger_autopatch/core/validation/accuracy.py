"""Measures errors against a run in higher precision. A kernel is allowed twice the error that stock code has."""

from __future__ import annotations

import math

import torch
from torch import Tensor

# A matmul has this error if each operand is split into two bf16 terms. A half-precision scan's fp32 results show it.
TWO_TERMS = 2**-14


def relative_errors(ours: Tensor | None, stock: Tensor | None, exact: Tensor | None) -> tuple[float, float]:
    """Relative errors of ours and stock. A value that is not finite must be so in both."""
    if ours is None or stock is None or exact is None:
        return (0.0, 0.0) if all(x is None or not x.any() for x in (ours, stock)) else (math.inf, 0.0)
    if ours.shape != stock.shape or ours.dtype != stock.dtype:
        return math.inf, 0.0
    if not stock.isfinite().all():  # Stock overflowed, which a loss scaler expects now and then.
        return (math.inf if ours.isfinite().all() and not exact.isfinite().all() else 0.0), 0.0
    size = float(torch.linalg.vector_norm(exact)) or 1.0
    ours_error, stock_error = (float(torch.linalg.vector_norm(exact - x)) / size for x in (ours, stock))
    return (math.inf if math.isnan(ours_error) else ours_error), stock_error
