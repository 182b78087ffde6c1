"""The ways of asking for gradients, or for none, that every kernel must follow."""

import pytest
import torch
from torch.utils.checkpoint import checkpoint

from liger_autopatch.core import runtime
from tests.ops.accuracy import assert_same_bits, check, check_without_kernels, gradients, listed
from tests.ops.catalogue import PUBLIC, each_of, each_operation
from tests.ops.tensors import BF16, FP32


def trained_names(case):
    return [name for name, x in case.leaves(case.inputs()).items() if x.requires_grad]


@each_operation
def test_backward_twice(build):
    def twice(*arguments):
        first = gradients(*arguments, retain_graph=True)
        copies = {name: grad.clone() for name, grad in first.items()}
        second = gradients(*arguments)
        assert_same_bits(first, copies)
        return second | {f"first {name}": grad for name, grad in first.items()}

    check(build(BF16), backward=twice)


@each_operation
def test_second_derivatives(build):
    def of_a_gradient_penalty(outputs, leaves, seeds):
        first = gradients(
            outputs, leaves, [seed * y for seed, y in zip(seeds, outputs, strict=True)], create_graph=True
        )
        penalty = sum(grad.square().sum() for grad in first.values())
        return gradients([penalty], leaves, [torch.ones_like(penalty)])

    check(build(FP32), backward=of_a_gradient_penalty)


@each_operation
def test_a_batch_of_gradients_at_once(build):
    def batched(outputs, leaves, seeds):
        return gradients(outputs, leaves, [torch.stack([seed, -2 * seed]) for seed in seeds], is_grads_batched=True)

    check(build(BF16).but(backward=()), backward=batched)


@each_operation
def test_each_input_as_the_only_one_that_trains(build):
    case = build(BF16)
    names = trained_names(case)
    for name in names:
        check(case.freezing(*set(names) - {name}).but(backward=()))


@each_operation
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_modes_without_gradients(build, mode):
    case = build(BF16)
    with mode():
        check(case.but(backward=()))
        assert not any(y.requires_grad for y in case.call(case.ours, case.leaves(case.inputs())))


@each_operation
def test_under_checkpointing(build):
    case = build(BF16)
    check(case.but(ours=lambda **tensors: checkpoint(case.ours, use_reentrant=False, **tensors)))


@each_of(PUBLIC)
def test_a_result_changed_in_place(build):
    check(build(BF16).wrapped(lambda function: lambda **tensors: [y.mul_(2) for y in listed(function(**tensors))]))


@each_of(PUBLIC)
@pytest.mark.parametrize("transform", ["vjp", "jvp"])
def test_function_transforms_take_the_reference(build, transform):
    def transformed(function):
        def derivatives(**tensors):
            name, x = next(iter(tensors.items()))

            def of_first(x):
                return listed(function(**tensors | {name: x}))[0]

            if transform == "jvp":
                return torch.func.jvp(of_first, (x,), (x.cos(),))
            y, pull_back = torch.func.vjp(of_first, x)
            return y, *pull_back(y)

        return derivatives

    case = build(FP32)
    check_without_kernels(case.wrapped(transformed).freezing(*trained_names(case)))


@each_of(PUBLIC, but=["moe"])
def test_vmap_takes_the_reference(build):
    def mapped(function):
        def on_two(**tensors):
            name, x = next(iter(tensors.items()))
            return torch.vmap(lambda x: listed(function(**tensors | {name: x}))[0])(torch.stack([x, -x]))

        return on_two

    check_without_kernels(build(FP32).wrapped(mapped))


@each_operation
def test_a_backward_kernel_that_fails_gives_way_to_pytorch(build):
    def broken(kernel, *_):
        raise runtime.KernelError(f"kernel {kernel.name} failed")

    def without_kernels(*arguments):
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(runtime.Kernel, "__call__", broken)
            return gradients(*arguments)

    with pytest.warns(UserWarning, match="using PyTorch for a backward pass"):
        check(build(BF16).but(backward=()), backward=without_kernels)
