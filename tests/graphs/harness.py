"""Runs a training script with `replay` and without it, and compares all that it returns."""

import copy

import torch

import liger_autopatch as la
from tests.batch.harness import small
from tests.support.activation import activate_afresh
from tests.support.compare import DEVICE
from tests.support.configs import FIRST_SPECIAL_TOKEN

EVERYTHING = "all"
# This selects few kernels, since they take most of a test's time in Triton's interpreter.
LIGHT = "replay,residual_norm"
WARM_UP = 3  # The last of this many calls is captured and replayed.


def model_of(family="llama", layers=1, checkpointing=None, **options):
    """`checkpointing` is None, or whether it is reentrant."""
    model = small(family, **{"num_hidden_layers": layers, "use_cache": False, **options}).train()
    if checkpointing is not None:
        model.gradient_checkpointing_enable({"use_reentrant": checkpointing})
    return model


def dense(length=7, seed=0, rows=2):
    """Without the ones, transformers 4 builds a dense mask in case the rows are packed."""
    ids = torch.randint(4, FIRST_SPECIAL_TOKEN, (rows, length), generator=torch.Generator().manual_seed(seed))
    return {"input_ids": ids.to(DEVICE), "labels": ids.to(DEVICE), "attention_mask": torch.ones_like(ids).to(DEVICE)}


def gradients(model):
    return {f"gradient of {n}": None if p.grad is None else p.grad.clone() for n, p in model.named_parameters()}


def step(model, batch):
    model.zero_grad(set_to_none=True)
    loss = model(**batch).loss
    loss.backward()
    return {"loss": loss.detach(), **gradients(model)}


def warm_up(model):
    return [step(model, dense(seed=seed)) for seed in range(WARM_UP)]


def entries():
    return [entry for entry in la.report().symbols if entry.kernel == "replay"]


def replays():
    return sum(entry.kernel_calls for entry in entries())


def graphs():
    return sum(entry.graphs for entry in entries())


def reasons():
    return " | ".join(entry.reason or "" for entry in entries())


def assert_close(ours, expected, tolerance, where="the result"):
    """A replay runs eager's kernels, on a longer batch. Only the order of some sums may differ."""
    __tracebackhide__ = True
    if isinstance(expected, dict | list | tuple):
        assert len(ours) == len(expected), where
        for key in expected if isinstance(expected, dict) else range(len(expected)):
            assert_close(ours[key], expected[key], tolerance, f"{where}[{key!r}]")
    elif isinstance(expected, torch.Tensor) and expected.is_floating_point():
        assert ours is not None and (ours.shape, ours.dtype) == (expected.shape, expected.dtype), where
        error, size = (ours.double() - expected.double()).norm().item(), expected.double().norm().item()
        assert error <= tolerance * max(size, 1e-3), f"{where} is off by {error:.1e} in {size:.1e}"
    else:
        assert torch.equal(ours, expected) if isinstance(expected, torch.Tensor) else ours == expected, where


def assert_like_eager(script, model, replayed, kernels=LIGHT, tolerance=2e-5):
    """`script(model)` returns tensors in lists and dicts. `replayed` layer calls, or else some, must be replays."""
    __tracebackhide__ = True
    found = []
    for selection in (f"{kernels},-replay", kernels):
        activate_afresh(selection)
        torch.manual_seed(1)
        found.append([script(own := copy.deepcopy(model)), torch.rand(4, device=DEVICE)])
    assert replays() if replayed is None else replays() == replayed, f"{replays()} replays: {reasons()}"
    assert_close(found[1], found[0], tolerance)
    return own
