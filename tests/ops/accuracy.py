"""Runs an operation three ways, forward and backward, and applies the accuracy rule."""

import dataclasses
from collections.abc import Callable, Collection

import torch

from tests.ops.launches import recorded_launches
from tests.ops.tensors import plain
from tests.support.compare import DEVICE, pooled_differences

TRIALS = 16  # Only a result that breaks the rule is tried again, up to this often, on its pooled error.


@dataclasses.dataclass(frozen=True)
class Case:
    inputs: Callable  # It draws {name: tensor}, which the three functions take as keywords.
    ours: Callable
    stock: Callable  # a model's eager PyTorch code
    reference: Callable  # It is given fp64 inputs.
    forward: Collection[str] = ()  # kernels that must launch
    backward: Collection[str] = ()
    frozen: Collection[str] = ()
    autocast: torch.dtype | None = None
    node: str | None = None  # the outputs' autograd node: the proof that ours ran, where it is all cuBLAS

    def but(self, **changes):
        return dataclasses.replace(self, **changes)

    def freezing(self, *names):
        return self.but(frozen={*self.frozen, *names})

    def changing(self, **changes):
        """The same case with a function applied to each named input."""
        return self.but(inputs=lambda: {name: changes.get(name, plain)(x) for name, x in self.inputs().items()})

    def laid_out(self, layout):
        return self.but(inputs=lambda: {name: layout(x) for name, x in self.inputs().items()})

    def wrapped(self, wrap):
        """The same case with `wrap` applied to all three functions."""
        return self.but(ours=wrap(self.ours), stock=wrap(self.stock), reference=wrap(self.reference))

    def leaves(self, inputs):
        trained = {name for name, x in inputs.items() if x.is_floating_point() and name not in self.frozen}
        return {name: x.detach().requires_grad_(name in trained) for name, x in inputs.items()}

    def call(self, function, inputs):
        with torch.autocast(DEVICE.type, self.autocast, enabled=self.autocast is not None):
            outputs = function(**inputs)
        return listed(outputs)


def listed(outputs):
    return [outputs] if isinstance(outputs, torch.Tensor) else list(outputs)


def widened(inputs):
    return {name: x.double() if x.is_floating_point() else x for name, x in inputs.items()}


def random_like(y):
    return torch.randn(y.shape).to(y)


def gradients(outputs, leaves, seeds, **options):
    """{name: gradient} of the leaves that need one. A seed of None leaves its output unused."""
    used = [
        (y, seed.to(y.dtype)) for y, seed in zip(outputs, seeds, strict=True) if seed is not None and y.requires_grad
    ]
    trained = {name: x for name, x in leaves.items() if x.requires_grad}
    if not used:
        return {}
    ends, seeds = zip(*used, strict=True)
    found = torch.autograd.grad(ends, list(trained.values()), seeds, allow_unused=True, **options)
    return {f"gradient of {name}": grad for name, grad in zip(trained, found, strict=True)}


def results(outputs, found):
    return {f"output {index}": y.detach() for index, y in enumerate(outputs)} | found


def step(case, function, inputs, seeds, backward=gradients):
    leaves = case.leaves(inputs)
    outputs = case.call(function, leaves)
    return results(outputs, backward(outputs, leaves, seeds))


def assert_same_bits(found, expected):
    __tracebackhide__ = True
    torch.testing.assert_close(found, expected, rtol=0, atol=0, equal_nan=True)


def _trial(case, seed_layout, unused, backward):
    inputs = case.inputs()
    leaves = case.leaves(inputs)
    outputs = case.call(case.stock, leaves)
    seeds = [None if index in unused else seed_layout(random_like(y)) for index, y in enumerate(outputs)]
    stock = results(outputs, backward(outputs, leaves, seeds))
    reference = step(case.but(autocast=None), case.reference, widened(inputs), seeds, backward)

    given = [*inputs.values(), *[seed for seed in seeds if seed is not None]]
    copies = [x.clone() for x in given]
    leaves = case.leaves(inputs)
    with recorded_launches() as in_forward:
        outputs = case.call(case.ours, leaves)
    assert case.node is None or {y.grad_fn.name() for y in outputs if y.requires_grad} == {case.node}
    with recorded_launches() as in_backward:
        ours = results(outputs, backward(outputs, leaves, seeds))
    assert set(case.forward) <= set(in_forward), f"forward launched only {in_forward}"
    assert set(case.backward) <= set(in_backward), f"backward launched only {in_backward}"
    assert_same_bits(given, copies)
    return ours, stock, reference


def check(case, seed_layout=plain, unused=(), backward=gradients):
    """Outputs and gradients follow the accuracy rule, the kernels launched, and nothing given was overwritten."""
    __tracebackhide__ = True
    problems = pooled_differences(_trial(case, seed_layout, unused, backward) for _ in range(TRIALS))
    assert not problems, problems


def check_without_kernels(case, **options):
    """The same for a call that must compute its reference instead."""
    __tracebackhide__ = True
    with recorded_launches() as launches:
        check(case.but(forward=(), backward=(), node=None), **options)
    assert not launches
