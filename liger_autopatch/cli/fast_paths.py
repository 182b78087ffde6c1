"""For `--check`: whether a model's padding would be skipped and its layers replayed, by the proofs that a job uses."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterator

import torch
from torch import nn

from liger_autopatch.batch.unpadding import dry_run, flat
from liger_autopatch.batch.unpadding.callers import Root
from liger_autopatch.core.dispatch import install
from liger_autopatch.core.dispatch.patched import PatchedFunction
from liger_autopatch.core.dispatch.scope import Scope, running
from liger_autopatch.core.runtime import Declined
from liger_autopatch.core.selection import Kernels
from liger_autopatch.graphs.call import GraphSpec
from liger_autopatch.layer.plan import LayerPlan, LayerPlans, NoPlan
from .meta_run import MetaCall, layer_calls, padded_inputs

_NOT_REACHED = "not known, since no layer was called in a pass without real values"


def forecast(model: nn.Module, kernels: Kernels, attention_obstacle: str | None) -> list[str]:
    """Lines for `unpad` and `replay`, if they are selected. The kernels must have been applied to the meta model."""
    if kernels.isdisjoint(("unpad", "replay")):
        return []
    calls = layer_calls(model, padded_inputs(model))
    lines = [f"unpad   {_padding(model, calls, kernels, attention_obstacle)}"] if "unpad" in kernels else []
    if "replay" in kernels:
        lines += [f"replay  {line}" for line in _replay(calls, kernels)]
    return lines


def _obstacles(
    calls: list[MetaCall], kernels: Kernels, kernel: str, require: Callable[[LayerPlan, nn.Module], object]
) -> Iterator[tuple[str, str | None]]:
    """For each call, its layer's class and why `require` declines its plan, or None."""
    plans: dict[PatchedFunction, LayerPlans] = {}
    for layer, args, kwargs in calls:
        try:
            patched = dry_run.layer_forward(layer, kernels, kernel)
            known = plans.setdefault(patched, LayerPlans(patched.stock))
            plan = known.find(*install.bind(patched, (layer, *args), kwargs))
            if isinstance(plan, NoPlan):
                raise Declined(f"it has no plan: {plan.reason}")
            require(plan, layer)
        except Declined as reason:
            yield type(layer).__name__, str(reason)
        else:
            yield type(layer).__name__, None


def _replay(calls: list[MetaCall], kernels: Kernels) -> Iterator[str]:
    if not calls:
        yield _NOT_REACHED
    found = list(_obstacles(calls, kernels, "replay", GraphSpec.of))
    for name, reason in dict.fromkeys(found):
        layers = f"{found.count((name, reason))} x {name}"
        if reason is None:
            yield f"{layers} would be replayed, where the GPU waits for Python"
        else:
            yield f"{layers} would not be replayed: {reason}"


def _padding(model: nn.Module, calls: list[MetaCall], kernels: Kernels, attention_obstacle: str | None) -> str:
    if "attention" not in kernels:
        return "padding would be kept: it needs attention to be selected too"
    if "attention_mask" not in inspect.signature(model.forward).parameters:
        return "padding would be kept: the model takes no attention_mask"
    if "encoder_outputs" in padded_inputs(model):
        return "not known, since its encoder takes no tokens"
    if attention_obstacle is not None:
        return f"padding would be kept, since attention stays stock: {attention_obstacle}"
    proof = _prove(model, kernels)
    if not isinstance(proof, str):
        return "padding would be skipped under Trainer and TRL, or with loss = model(**batch).loss"
    if not calls:
        return _NOT_REACHED
    reason = proof.replace("\n", ": ", 1)
    in_backward = _obstacles(calls, kernels, "unpad", lambda *found: flat.flat_spec(*found).patched_attention())
    if any(obstacle is None for _, obstacle in in_backward):
        return f"padding would be skipped only in backward, in large batches: {reason}"
    return f"padding would be kept: {reason}"


def _prove(model: nn.Module, kernels: Kernels) -> dry_run.Proof | str:
    """The dry run of a training step whose caller keeps only the loss, or every output if there is no loss."""
    for module in model.modules():  # The dry run makes up floats, but copies integers, such as default positions.
        for name, x in module._buffers.items():
            if x is not None and x.is_meta and not x.is_floating_point():
                module._buffers[name] = torch.ones((), dtype=x.dtype, device="cpu").expand(x.shape)
    inputs, outer = padded_inputs(model), running.scope
    try:
        running.scope = Scope(kernels, outer)
        return dry_run.prove(Root(model, inputs, keeps_only_loss="labels" in inputs), model, set())
    finally:
        running.scope = outer
