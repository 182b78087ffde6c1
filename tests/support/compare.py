"""The accuracy rule: against a more precise reference, our error is at most twice stock's own."""

import math
from collections import Counter, defaultdict

import torch

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")


def reference_dtype(dtype):
    return torch.float64 if dtype == torch.float32 else torch.float32


def structural_difference(ours, stock):
    """How `ours` differs from `stock` in anything but its finite values, or None."""
    if ours is None or stock is None:
        return None if ours is stock else f"{'ours' if ours is None else 'stock'} is None and the other is not"
    if ours.dtype != stock.dtype:
        return f"dtype is {ours.dtype}, stock's is {stock.dtype}"
    if ours.shape != stock.shape:
        return f"shape is {tuple(ours.shape)}, stock's is {tuple(stock.shape)}"
    for kind in (torch.isnan, torch.isposinf, torch.isneginf):
        if not torch.equal(kind(ours), kind(stock)):
            return f"{kind.__name__} holds for {int(kind(ours).sum())} values, for {int(kind(stock).sum())} of stock's"
    return None


def error_norms(ours, stock, reference):
    """L2 norms over the finite values: our error, the error that stock stands for, and the reference itself.

    Stock can be exact by luck, so it stands for no less than one rounding: at worst eps / 2, and about eps / 4 when
    averaged over many values.
    """
    rounding = torch.finfo(stock.dtype).eps / (2 if stock.numel() < 64 else 4)
    ours, stock, reference = (t.detach().to(stock.device, torch.float64) for t in (ours, stock, reference))
    finite = stock.isfinite() & reference.isfinite()
    norms = [t.where(finite, 0).norm() for t in (ours - reference, stock - reference, reference)]
    our_error, stock_error, size = torch.stack(norms).tolist()
    return our_error, max(stock_error, rounding * size), size


def excess_error(our_error, stock_error, size):
    """How the norms of `error_norms` break the rule, or None."""
    if our_error <= 2 * stock_error:
        return None
    size = size or 1.0
    return f"error {our_error / size:.2e} is more than twice stock's {stock_error / size:.2e}"


def assert_accurate(ours, stock, reference, name="result"):
    """`ours` has stock's dtype, shape and non-finite values, and follows the accuracy rule."""
    __tracebackhide__ = True
    problem = structural_difference(ours, stock)
    if problem is None and stock is not None:
        assert reference.shape == stock.shape, f"{name}: the reference has another shape than stock"
        problem = excess_error(*error_norms(ours, stock, reference))
    assert problem is None, f"{name}: {problem}"


def pooled_differences(trials):
    """Applies the rule to trials of (ours, stock, reference), each {name: tensor}; returns {name: what is wrong}.

    The error of a scalar or a short vector is one random draw, and is often twice another such draw by chance. So a
    result that fails is judged again on its error pooled with the next trials': chance averages out, a fault does not.
    """
    pooled = defaultdict(lambda: (0.0, 0.0, 0.0))
    suspects = None
    for ours, stock, reference in trials:
        broken = {name: structural_difference(ours.get(name), stock.get(name)) for name in stock | ours}
        if any(broken.values()):
            return {name: problem for name, problem in broken.items() if problem}
        names = suspects or stock
        for name in names:
            if stock[name] is not None:
                norms = error_norms(ours[name], stock[name], reference[name])
                pooled[name] = tuple(map(math.hypot, pooled[name], norms))
        suspects = {name: problem for name in names if (problem := excess_error(*pooled[name]))}
        if not suspects:
            break
    return suspects


def kernel_calls(report):
    """Launches by kernel name, from a `Report` or from its JSON form."""
    calls = Counter()
    for row in (report if isinstance(report, dict) else report.as_dict())["symbols"]:
        calls[row["kernel"]] += row["kernel_calls"]
    return +calls
