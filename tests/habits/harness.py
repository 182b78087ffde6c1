"""Runs a piece of ordinary training code on stock code and on the kernels, and judges it by the accuracy rule."""

import contextlib
import copy
import gc
from dataclasses import dataclass

import pytest
import torch

import liger_autopatch as la
from tests.support.activation import activate_afresh
from tests.support.compare import DEVICE, kernel_calls, pooled_differences
from tests.support.models import tiny_batch, tiny_model
from tests.support.reference import fp64_tolerated, precise_copy

BODY = {"rms_norm", "rope", "swiglu"}
LOSS = "fused_linear_cross_entropy"
TRIALS = 12


@dataclass
class Run:
    """What the code under test is given."""

    model: torch.nn.Module
    batch: dict
    is_reference: bool  # the run in a wider dtype

    def autocast(self, enabled=True):
        return torch.autocast(DEVICE.type, torch.bfloat16, enabled=enabled and not self.is_reference)

    def edit(self, tensor):
        """An in-place change that stock tolerates, and that so has no effect on gradients. A wider run may save it."""
        if not self.is_reference:
            with torch.no_grad():
                tensor.mul_(0.5)

    def gradients(self):
        return {f"gradient of {name}": parameter.grad for name, parameter in self.model.named_parameters()}

    def step(self, **inputs):
        loss = self.model(**self.batch | inputs).loss
        loss.backward()
        return {"loss": loss} | self.gradients()


def model_of(family="llama", layers=1, **options):
    return tiny_model(family, **{"num_hidden_layers": layers, "use_cache": False, **options})


def with_lora(model, targets="all-linear", **options):
    peft = pytest.importorskip("peft")
    torch.manual_seed(2)
    config = peft.LoraConfig(r=4, target_modules=targets, init_lora_weights=False, **options)
    return peft.get_peft_model(model, config).base_model.model


def noise_like(tensor):
    """The same values in every dtype."""
    generator = torch.Generator().manual_seed(tensor.numel())
    return (torch.randint(-8, 9, tensor.shape, generator=generator) / 256).to(tensor)


def offloading(held=None):
    """Copies each saved tensor to plain strides, as pinned offloading does. Backward takes it out of `held`."""
    held = {} if held is None else held

    def pack(tensor):
        held[key := object()] = torch.empty_like(tensor, memory_format=torch.contiguous_format).copy_(tensor.detach())
        return key

    return torch.autograd.graph.saved_tensors_hooks(pack, held.pop)


def live_bytes():
    gc.collect()
    plain = [
        x for x in gc.get_objects() if type(x) in (torch.Tensor, torch.nn.Parameter) and x.device.type == DEVICE.type
    ]
    storages = [x.untyped_storage() for x in plain if torch._C._has_storage(x)]
    return sum({storage.data_ptr(): storage.nbytes() for storage in storages}.values())


@contextlib.contextmanager
def new_tensors():
    """Turns the collector off. Gives a function that lists the tensors which were made since, and are still alive."""

    def alive():
        plain = [x for x in gc.get_objects() if type(x) is torch.Tensor and x.device.type == DEVICE.type]
        return [x for x in plain if torch._C._has_storage(x)]

    gc.disable()
    gc.freeze()  # This hides every older object.
    try:
        yield alive
    finally:
        gc.unfreeze()
        gc.enable()


def results_of(code, model, seed, is_reference=False):
    model = copy.deepcopy(model)
    torch.manual_seed(seed)
    found = code(Run(model, tiny_batch(model, length=7, seed=seed), is_reference))
    return {name: None if value is None else value.detach() + 0 for name, value in found.items()}


def assert_like_stock(code, model, kernels=BODY, selection="all", is_half=None):
    """`code(run)` returns named tensors. `is_half` says that it uses autocast. Returns the kernels' calls."""
    __tracebackhide__ = True
    wide = copy.deepcopy(model).float() if is_half else precise_copy(model)
    activate_afresh(selection)

    def trial(seed):
        with la.disabled():
            stock = results_of(code, model, seed)
            with contextlib.nullcontext() if is_half else fp64_tolerated():
                reference = results_of(code, wide, seed, is_reference=True)
        return results_of(code, model, seed), stock, reference

    differences = pooled_differences(map(trial, range(TRIALS)))
    assert not differences, "\n".join(f"{name}: {problem}" for name, problem in differences.items())
    calls = kernel_calls(la.report())
    assert set(kernels) <= set(calls), la.report()
    return calls
