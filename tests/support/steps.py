"""Compares a whole training step with stock's: loss, logits and every gradient."""

import contextlib
import copy
import math
from collections import defaultdict
from unittest import mock

import torch

import liger_autopatch as la
from tests.support.compare import error_norms, excess_error, reference_dtype, structural_difference
from tests.support.models import tiny_batch
from tests.support.routing import Routing

MAX_BATCHES = 16


class UselessReference(AssertionError):
    """The precise run is not the same computation as stock's, so nothing can be judged against it."""


def run_step(model, batch, seed=0):
    """One forward and backward pass, as named CPU tensors. Unused parameters' gradients are None."""
    torch.manual_seed(seed)
    model.zero_grad(set_to_none=True)
    outputs = model(**copy.deepcopy(batch))
    loss = outputs.get("loss")
    if loss is None:
        result = outputs["logits"] if "logits" in outputs else outputs[0]
        # A plain sum of a normalised output would have next to no gradient.
        weights = torch.randn(result.shape, generator=torch.Generator().manual_seed(seed)).to(result.device)
        (result * weights).sum().backward()
        results = {"output": result.detach()}
    else:
        loss.backward()
        # Logits are read last: reading them earlier would keep the loss from being fused.
        results = {"loss": loss.detach()} | {k: _dense(v) for k, v in outputs.items() if k.endswith("logits")}
    results |= {f"gradient of {name}": parameter.grad for name, parameter in model.named_parameters()}
    model.zero_grad(set_to_none=True)
    return {name: None if value is None else value.cpu() for name, value in results.items()}


def _dense(logits):
    logits = torch.cat([part.flatten() for part in logits]) if isinstance(logits, tuple) else logits
    return torch.empty(logits.shape, dtype=logits.dtype, device=logits.device).copy_(logits.detach())


def precise_copy(model):
    """The same weights in the next wider dtype."""
    wide = reference_dtype(model.dtype)
    reference = copy.deepcopy(model)
    reference = reference.double() if wide == torch.float64 else reference.float()
    for module in reference.modules():
        # torch's grouped matrix product has no fp64.
        if hasattr(getattr(module, "config", None), "_experts_implementation"):
            module.config._experts_implementation = "eager"
    return reference


@contextlib.contextmanager
def _fp64_tolerated():
    """A few models assume that nothing is wider than fp32: in a router, a sum of experts, a mask's lowest value."""
    stock_linear, stock_full, stock_index_add_ = torch.nn.functional.linear, torch.full, torch.Tensor.index_add_

    def linear(input, weight, bias=None):
        return stock_linear(input.double() if weight.dtype == torch.float64 else input, weight, bias)

    def full(size, fill_value, **options):
        if isinstance(fill_value, float) and fill_value == torch.finfo(torch.float64).min:
            options.setdefault("dtype", torch.float64)
        return stock_full(size, fill_value, **options)

    def index_add_(total, dim, index, source, **options):
        return stock_index_add_(total, dim, index, source.to(total.dtype), **options)

    with (
        mock.patch.object(torch.nn.functional, "linear", linear),
        mock.patch.object(torch, "full", full),
        mock.patch.object(torch.Tensor, "index_add_", index_add_),
    ):
        yield


def _require_agreement(stock, reference, dtype):
    """The rule says nothing if stock itself is far from the reference, as when dtypes draw other random numbers."""
    name = "logits" if "logits" in stock else next(iter(stock))
    _, error, size = error_norms(stock[name], stock[name], reference[name])
    if not 0 < error <= 3 * math.sqrt(torch.finfo(dtype).eps) * size:
        raise UselessReference(f"stock's {name} is {error:.1e} away from a reference of size {size:.1e}")


def _cast(batch, dtype):
    return {k: v.to(dtype) if torch.is_tensor(v) and v.is_floating_point() else v for k, v in batch.items()}


def step_differences(model, make_batch=tiny_batch):
    """Results of a step that break the accuracy rule under the active kernels, as {name: what is wrong}.

    The error of a scalar or a short vector is one random draw, and is often twice another such draw by chance. So a
    result that fails is judged again on its error pooled over further batches, from `make_batch(model, seed=n)`: chance
    averages out, and a fault does not.
    """
    reference_model = precise_copy(model)
    squares = defaultdict(lambda: (0.0, 0.0, 0.0))
    suspects = None
    for seed in range(MAX_BATCHES):
        batch, routing = make_batch(model, seed=seed), Routing()
        with la.disabled(), routing.recorded(), _fp64_tolerated():
            reference = run_step(reference_model, _cast(batch, reference_model.dtype), seed)
        with la.disabled(), routing.replayed():
            stock = run_step(model, batch, seed)
        if seed == 0:
            _require_agreement(stock, reference, model.dtype)
        with routing.replayed():
            ours = run_step(model, batch, seed)

        broken = {name: structural_difference(ours.get(name), stock.get(name)) for name in {**stock, **ours}}
        if any(broken.values()):
            return {name: problem for name, problem in broken.items() if problem}
        problems = {}
        for name in suspects or stock:
            if stock[name] is not None:
                norms = error_norms(ours[name], stock[name], reference[name])
                squares[name] = tuple(total + norm**2 for total, norm in zip(squares[name], norms, strict=True))
            problems[name] = excess_error(*map(math.sqrt, squares[name]))
        suspects = {name: problem for name, problem in problems.items() if problem}
        if not suspects:
            break
    return suspects


def assert_step_matches_stock(model, make_batch=tiny_batch):
    """With kernels active, a step gives stock's loss, logits and gradients by the accuracy rule."""
    __tracebackhide__ = True
    differences = step_differences(model, make_batch)
    assert not differences, "\n".join(f"{name}: {problem}" for name, problem in differences.items())
