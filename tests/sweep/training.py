"""Trains three copies of a model side by side: with the kernels, stock, and stock in a wider dtype."""

import copy
import functools
import itertools

import torch

import liger_autopatch as la
from tests.batch.harness import trainers_loss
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

    def train(self, make_batch, steps, under_trainer=False):
        """The losses and gradients that break the rule.

        A step's pooled trials all have the same weights. An update can shrink a gradient tenfold, and its error too, so
        that the first trial would outweigh all the others.
        """

        def trial(seed):
            batch, routing = make_batch(self.ours, seed=seed), Routing()
            run = functools.partial(loss_and_gradients, batch=batch, under_trainer=under_trainer)
            stock, reference = self._run_stock(run, routing)
            with _replayed(routing, batch):
                ours = run(self.ours)
            return ours, stock, reference

        for step in range(steps):
            first, later = trial(step), map(trial, range(step + 1, step + MAX_BATCHES))
            if differences := pooled_differences(itertools.chain([first], later)):
                return {f"step {step + 1}, {name}": problem for name, problem in differences.items()}
            self._update(first[1])
        return {}

    def predict(self, batch):
        """The logits, if they break the rule at the real positions or at the padded ones."""
        routing, run = Routing(), functools.partial(_logits, batch=batch)
        stock, reference = self._run_stock(run, routing)
        with _replayed(routing, batch):
            return pooled_differences([(run(self.ours), stock, reference)])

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


def _replayed(routing, batch):
    ids = batch["input_ids"]
    may_share = len(ids) > 1 and ids[0, 1] == ids[1, 1]
    return routing.replayed(batch.get("attention_mask"), ids if may_share else None)


def _as_trainer_would(model, batch):
    return trainers_loss(model, batch | {"use_cache": False})


def loss_and_gradients(model, batch, under_trainer=False):
    loss = forward_afresh(model, batch, **{"call": _as_trainer_would} if under_trainer else {})["loss"]
    loss.backward()
    results = {"loss": loss.detach()} | {f"gradient of {name}": p.grad for name, p in model.named_parameters()}
    model.zero_grad(set_to_none=True)
    return {name: None if value is None else value.cpu() for name, value in results.items()}


def _logits(model, batch):
    logits = dense(forward_afresh(model, batch)["logits"]).cpu()
    if "attention_mask" not in batch or "decoder_input_ids" in batch:
        return {"logits": logits}
    real = batch["attention_mask"].bool().cpu()
    return {"logits": logits[real], "padded positions' logits": logits[~real]}
