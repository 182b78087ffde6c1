"""Sizes, strides and values that every kernel must take as stock does."""

import pytest
import torch

from tests.ops.accuracy import assert_same_bits, check, check_without_kernels, random_like, step, widened
from tests.ops.catalogue import OPERATIONS, PUBLIC, each_of, each_operation
from tests.ops.tensors import BF16, FP16, FP32, ON_GPU, expanded, sliced, transposed, uniform


def seeds_for(case, inputs):
    return [random_like(y) for y in case.call(case.stock, inputs)]


def with_first_value(x, value):
    x = x.clone()
    x[(0,) * x.ndim] = value
    return x


@each_operation
def test_one_row(build):
    check(build(BF16, rows=(1, 1)))


@each_operation
@pytest.mark.parametrize("rows", [(0, 3), (2, 0)], ids=["no batch", "no length"])
def test_zero_rows(build, rows):
    check(build(BF16, rows=rows).but(forward=(), backward=()))


@each_operation
@pytest.mark.parametrize("layout", [transposed, sliced, expanded])
def test_strided_inputs_and_gradients(build, layout):
    check(build(BF16).laid_out(layout), seed_layout=layout)


@each_operation
def test_gradient_of_a_sum(build):
    check(build(BF16), seed_layout=uniform)


@each_of(OPERATIONS, but=["delta_rule", "ssm_scan"])  # A NaN fills a whole chunk, and stock's chunks differ.
def test_nan_spreads_as_in_stock(build):
    case = build(FP16)
    check(case.changing(**{next(iter(case.inputs())): lambda x: with_first_value(x, torch.nan)}))


@each_operation
@pytest.mark.parametrize("source", ["input", "gradient"])
def test_an_overflow_reaches_the_same_results_as_in_stock(build, source, launches):
    """That is what a loss scaler asks. Whether it arrives as NaN or as infinity depends on the order of a sum."""
    case = build(FP16)
    inputs = case.inputs()
    seeds, first = seeds_for(case, inputs), next(iter(inputs))
    if source == "input":
        inputs[first] = with_first_value(inputs[first], torch.inf)
    else:
        seeds[0] = with_first_value(seeds[0], torch.inf)
    ours, stock = (step(case, function, inputs, seeds) for function in (case.ours, case.stock))
    ours, stock = ({name for name, x in found.items() if not x.isfinite().all()} for found in (ours, stock))
    assert stock and ours == stock
    assert {*case.forward, *case.backward} <= set(launches)


@each_operation
def test_the_same_bits_on_every_run(build, launches):
    case = build(BF16, rows=(8, 1000) if ON_GPU else (2, 5))
    inputs = case.inputs()
    seeds = seeds_for(case, inputs)
    first = step(case, case.ours, inputs, seeds)
    for _ in range(5 if ON_GPU else 1):
        assert_same_bits(step(case, case.ours, inputs, seeds), first)
    assert {*case.forward, *case.backward} <= set(launches)


@each_of(PUBLIC)
def test_fp64_takes_the_reference(build, launches):
    case = build(FP32)
    inputs = widened(case.inputs())
    seeds = seeds_for(case, inputs)
    torch.testing.assert_close(step(case, case.ours, inputs, seeds), step(case, case.reference, inputs, seeds))
    assert not launches


@each_of(PUBLIC, but=["moe"])  # Its routing needs real values, in stock too.
def test_meta_tensors_take_the_reference(build, launches):
    case = build(BF16)
    inputs = case.inputs()
    found = case.call(case.ours, {name: x.to("meta") for name, x in inputs.items()})
    assert [(y.is_meta, y.shape, y.dtype) for y in found] == [
        (True, y.shape, y.dtype) for y in case.call(case.stock, inputs)
    ]
    assert not launches


class Marked(torch.Tensor):
    pass


@each_of(PUBLIC)
def test_subclasses_take_the_reference(build):
    case = build(BF16)

    def ours(**tensors):
        first = next(iter(tensors))
        outputs = case.call(case.ours, tensors | {first: tensors[first].as_subclass(Marked)})
        assert type(outputs[0]) is Marked
        return [y.as_subclass(torch.Tensor) for y in outputs]

    check_without_kernels(case.but(ours=ours))


@pytest.mark.gpu
@each_of(PUBLIC)
def test_cpu_tensors_take_the_reference(build):
    check_without_kernels(build(FP32).laid_out(torch.Tensor.cpu))


@pytest.mark.gpu
@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
@each_operation
def test_a_gpu_that_is_not_the_current_one(build):
    check(build(BF16))
    check(build(BF16).laid_out(lambda x: x.to("cuda:1")))
    assert torch.cuda.current_device() == 0
