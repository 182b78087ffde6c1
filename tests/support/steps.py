"""Compares a whole training step with stock's: loss, logits and every gradient."""

import copy
import math

import torch

import liger_autopatch as la
from tests.support.compare import error_norms, pooled_differences
from tests.support.models import tiny_batch
from tests.support.reference import fp64_tolerated, precise_copy
from tests.support.routing import Routing

MAX_BATCHES = 16


class UselessReference(AssertionError):
    """The precise run is not the same computation as stock's, so nothing can be judged against it."""


def forward_afresh(model, batch, seed=0, call=lambda model, batch: model(**batch)):
    torch.manual_seed(seed)
    # A recurrent model may keep its last state in a module, which would join this step to the next.
    unset = [(module, name) for module in model.modules() for name, value in vars(module).items() if value is None]
    batch = {name: x.to(model.dtype) if name == "pixel_values" else x for name, x in copy.deepcopy(batch).items()}
    outputs = call(model, batch)
    for module, name in unset:
        if torch.is_tensor(vars(module).get(name)):
            setattr(module, name, None)
    return outputs


def run_step(model, batch, seed=0):
    """One forward and backward pass, as named CPU tensors. Unused parameters' gradients are None."""
    model.zero_grad(set_to_none=True)
    outputs = forward_afresh(model, batch, seed)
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
        results = {"loss": loss.detach()} | {k: dense(v) for k, v in outputs.items() if k.endswith("logits")}
    results |= {f"gradient of {name}": parameter.grad for name, parameter in model.named_parameters()}
    model.zero_grad(set_to_none=True)
    return {name: None if value is None else value.cpu() for name, value in results.items()}


def dense(logits):
    logits = torch.cat([part.flatten() for part in logits]) if isinstance(logits, tuple) else logits
    return torch.empty(logits.shape, dtype=logits.dtype, device=logits.device).copy_(logits.detach())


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

    Batches come from `make_batch(model, seed=n)`.
    """
    reference_model = precise_copy(model)

    def trial(seed):
        batch, routing = make_batch(model, seed=seed), Routing()
        with la.disabled(), routing.recorded(), fp64_tolerated():
            reference = run_step(reference_model, _cast(batch, reference_model.dtype), seed)
        with la.disabled(), routing.replayed():
            stock = run_step(model, batch, seed)
        if seed == 0:
            _require_agreement(stock, reference, model.dtype)
        with routing.replayed():
            return run_step(model, batch, seed), stock, reference

    return pooled_differences(map(trial, range(MAX_BATCHES)))


def assert_step_matches_stock(model, make_batch=tiny_batch):
    """With kernels active, a step gives stock's loss, logits and gradients by the accuracy rule."""
    __tracebackhide__ = True
    differences = step_differences(model, make_batch)
    assert not differences, "\n".join(f"{name}: {problem}" for name, problem in differences.items())
