"""Trains three copies of a model side by side: with the kernels, stock, and stock in a wider dtype."""

import copy
import functools

import torch

import liger_autopatch as la
from tests.support.compare import pooled_differences
from tests.support.reference import fp64_tolerated, precise_copy
from tests.support.routing import Routing
from tests.support.steps import MAX_BATCHES, _require_agreement, dense, forward_afresh

STEP_SIZE = 2**-9


class StockFails(Exception):
    """The model itself cannot train on such a batch, so there is nothing to compare with."""


class Copies:
    """They always have the same weights, so that each step can be judged by the accuracy rule."""

    def __init__(self, model):
        self.ours, self.stock, self.reference = model, copy.deepcopy(model), precise_copy(model)

    def require_stock(self, batch):
        try:
            stock, reference = self._run_stock(functools.partial(_logits, batch=batch), Routing())
            _require_agreement(stock, reference, self.stock.dtype)
            results = self._run_stock(functools.partial(loss_and_gradients, batch=batch), Routing())
        except Exception as error:
            raise StockFails(" ".join(f"{type(error).__name__}: {error}".split())[:120]) from error
        if not all(value.isfinite().all() for result in results for value in result.values() if value is not None):
            raise StockFails("its loss or gradients are not finite")

    def train(self, make_batch, steps):
        """The losses and gradients that break the rule. No logits are read, as that would keep the padding."""

        @functools.cache
        def trial(seed):
            batch, routing = make_batch(self.ours, seed=seed), Routing()
            stock, reference = self._run_stock(functools.partial(loss_and_gradients, batch=batch), routing)
            with routing.replayed(batch.get("attention_mask")):
                ours = loss_and_gradients(self.ours, batch)
            self._update(stock)
            return ours, stock, reference

        for step in range(steps):
            if differences := pooled_differences(map(trial, range(step, step + MAX_BATCHES))):
                return {f"step {step + 1}, {name}": problem for name, problem in differences.items()}
        return {}

    def predict(self, batch):
        """Runs a forward pass now. The function returned reads its logits, and judges those at real positions."""
        routing = Routing()
        stock, reference = self._run_stock(functools.partial(_logits, batch=batch), routing)
        with routing.replayed(batch.get("attention_mask")):
            outputs = forward_afresh(self.ours, batch)
        return lambda: pooled_differences([(_real_logits(outputs, batch), stock, reference)])

    def _run_stock(self, run, routing):
        with la.disabled(), routing.recorded(), fp64_tolerated():
            reference = run(self.reference)
        with la.disabled(), routing.replayed():
            return run(self.stock), reference

    @torch.no_grad()
    def _update(self, results):
        for name, weight in self.stock.named_parameters():
            if (gradient := results[f"gradient of {name}"]) is not None:
                weight -= STEP_SIZE * gradient.sign().to(weight.device)
                self.ours.get_parameter(name).copy_(weight)
                self.reference.get_parameter(name).copy_(weight)


def loss_and_gradients(model, batch):
    loss = forward_afresh(model, batch)["loss"]
    loss.backward()
    results = {"loss": loss.detach()} | {f"gradient of {name}": p.grad for name, p in model.named_parameters()}
    model.zero_grad(set_to_none=True)
    return {name: None if value is None else value.cpu() for name, value in results.items()}


def _logits(model, batch):
    return _real_logits(forward_afresh(model, batch), batch)


def _real_logits(outputs, batch):
    logits = dense(outputs["logits"])
    return {"logits": (logits[batch["attention_mask"].bool()] if "attention_mask" in batch else logits).cpu()}
