"""Runs an operation's kernels and its reference on a sample, forward and backward, and judges the difference."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import NamedTuple, TypeAlias

import torch
from torch import Tensor

from liger_autopatch.core.autograd.records import gradients_of, map_record
from liger_autopatch.core.trees import leaves_of
from .accuracy import TWO_TERMS, relative_errors
from .samples import Arrangement, Blank, Sampler, drawn

Results: TypeAlias = list[Tensor | None]
MOST_DRAWS = 4  # A short vector's error can be large by chance, so a result that fails is pooled with further draws.
_TF32_ERROR = 2**-8  # This is four times TF32's epsilon, since an fp32 reference has that error too.


class Subject(NamedTuple):
    """An operation, as a comparison sees it."""

    name: str
    run: Callable[..., object]  # Both take a spec and inputs.
    reference: Callable[..., object]
    sampler: Sampler


class Sample(NamedTuple):
    """All that decides which kernel variants a call launches."""

    spec: object
    inputs: tuple  # a record with a Blank for each tensor
    autocast: torch.dtype | None
    allows_tf32: bool
    has_backward: bool
    gradients: tuple[Arrangement | None, ...] = ()  # There is one per output, or none if all are contiguous.


def _set_autocast(device: torch.device, dtype: torch.dtype | None) -> None:
    """Sets it for this thread directly, since leaving `torch.autocast` would empty the script's cast-weight cache."""
    torch.set_autocast_cache_enabled(False)
    torch.set_autocast_enabled(device.type, dtype is not None)
    if dtype is not None:
        torch.set_autocast_dtype(device.type, dtype)


def _widened(x: Tensor, dtype: torch.dtype) -> Tensor:
    return x.detach().to(dtype).requires_grad_(x.requires_grad) if x.is_floating_point() else x


def _seeds(sample: Sample, ours: Results, theirs: Results) -> tuple[Blank | None, ...]:
    """The gradients that backward starts from. An output that either side lacks gets none, and is not compared."""
    arrangements = sample.gradients or [Arrangement()] * len(ours)
    return tuple(
        Blank(y.shape, y.dtype, arrangement=how)
        if y is not None and y.requires_grad and how and other is not None
        else None
        for y, other, how in zip(ours, theirs, arrangements, strict=True)
    )


class _Error(NamedTuple):
    """Norms over one result."""

    found: float
    allowed: float
    size: float  # the norm of the result itself


class _SampleDraw:
    """One draw of a sample's tensors."""

    def __init__(self, sampler: Sampler, sample: Sample, device: torch.device, number: int) -> None:
        self.device, self.generator = device, torch.Generator(device).manual_seed(number)
        self.spec, self.inputs = sampler.complete(*drawn((sample.spec, sample.inputs), self.generator))
        self.seed_state = self.generator.get_state()

    def forward(self, function: Callable, inputs: tuple, autocast: torch.dtype | None) -> Results:
        _set_autocast(self.device, autocast)
        found = function(self.spec, inputs)
        _set_autocast(self.device, None)
        return [found] if isinstance(found, Tensor) else list(found)

    def backward(self, outputs: Results, inputs: tuple, seeds: tuple[Blank | None, ...]) -> Results:
        """The outputs and the inputs' gradients. Each pass draws the seeds again, since it may write over them."""
        leaves = [x for x in leaves_of(inputs) if x is not None and x.requires_grad]
        gradients = gradients_of(outputs, leaves, drawn(seeds, self.generator.set_state(self.seed_state)))
        return [*[None if y is None else y.detach() for y in outputs], *gradients]


def _errors(subject: Subject, sample: Sample, device: torch.device, number: int) -> dict[str, _Error]:
    """The kernels may have twice the error that the reference has in the narrowest dtype, against a wider run.

    A reference may round fewer intermediate results than a kernel must, so a few roundings are always allowed.
    """
    draw = _SampleDraw(subject.sampler, sample, device, number)
    inputs, reference = draw.inputs, subject.sampler.reference or subject.reference
    ours = draw.forward(subject.run, inputs, sample.autocast)
    dtypes = [x.dtype for x in (*leaves_of(inputs), *ours) if x is not None and x.is_floating_point()]
    narrowest = max([*dtypes, sample.autocast or torch.float32], key=lambda dtype: torch.finfo(dtype).eps)
    wide_dtype, autocast = (torch.float64, None) if narrowest == torch.float32 else (torch.float32, narrowest)
    widened = map_record(lambda x: _widened(x, wide_dtype), inputs)
    exact = draw.forward(reference, widened, None)
    stock = draw.forward(reference, inputs, autocast)  # A backward pass may release tensors of the spec.
    seeds = _seeds(sample, ours, exact)
    ours, exact = draw.backward(ours, inputs, seeds), draw.backward(exact, widened, seeds)
    del widened
    stock = draw.backward(stock, inputs, seeds)
    rounding = max(2 * torch.finfo(narrowest).eps, _TF32_ERROR if sample.allows_tf32 else TWO_TERMS)
    errors, count = {}, len(seeds)
    for at, (own, theirs, wide) in enumerate(zip(ours, stock, exact, strict=True)):
        if at >= count or (own is not None and theirs is not None):
            theirs = theirs if own is None or theirs is None else theirs.to(own.dtype)
            wide = None if wide is None else wide.to(wide_dtype)
            error, stock_error = relative_errors(own, theirs, wide)
            size = 1.0 if wide is None else float(torch.linalg.vector_norm(wide)) or 1.0
            name = f"output {at}" if at < count else f"gradient {at - count}"
            errors[name] = _Error(error * size, max(2 * stock_error, rounding) * size, size)
    return errors


def find_fault(subject: Subject, sample: Sample, device: torch.device) -> str | None:
    """What is wrong with the kernels' results, if anything. It sets autocast and the grad mode of its thread."""
    torch.set_grad_enabled(sample.has_backward)
    faults: dict[str, _Error] = {}
    for number in range(MOST_DRAWS):
        errors = _errors(subject, sample, device, number)
        pooled = {name: _Error(*map(math.hypot, earlier, errors[name])) for name, earlier in faults.items()} or errors
        if not (faults := {name: error for name, error in pooled.items() if error.found > error.allowed}):
            return None
    name, (found, allowed, size) = next(iter(faults.items()))
    return f"{name} has error {found / size:.1e}, and {allowed / size:.1e} is allowed"
