"""The launcher, which keeps compiled variants and so must tell apart everything that Triton specialises on."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from liger_autopatch import kernels
from liger_autopatch.core import runtime
from liger_autopatch.ops.norm import kernels as norm_kernels
from tests.ops.accuracy import assert_same_bits, check, step
from tests.ops.catalogue import each_operation
from tests.ops.launches import every_kernel
from tests.ops.norm.cases import WIDTH, rms_norm
from tests.ops.tensors import BF16, normal, sliced


@pytest.fixture
def compiled_variants(monkeypatch):
    """Empties each kernel's cache, and counts what is in them."""
    for kernel in every_kernel():
        monkeypatch.setattr(kernel, "_compiled", {})
    return lambda: {kernel.name: len(kernel._compiled) for kernel in every_kernel()}


def misaligned(x):
    """Contiguous, but one element past an aligned address."""
    return x.new_empty(x.numel() + 1)[1:].view(x.shape).copy_(x)


def with_every_label(case):
    """Skipping ignored rows is a variant of its own, whatever the size."""
    return case.changing(target=lambda target: target.clamp(min=0))


@each_operation
def test_no_constant_depends_on_the_batch_size_or_length(build, monkeypatch):
    variants = set()
    launch = runtime.Kernel.__call__

    def spy(kernel, grid, pointers, strides, scalars, *fixed):
        variants.add((kernel.name, *[(stride == 1, stride % 16 == 0) for stride in strides], *fixed))
        launch(kernel, grid, pointers, strides, scalars, *fixed)

    def run(rows):
        case = build(BF16, rows=rows)
        inputs = case.inputs()
        step(case, case.ours, inputs, case.call(case.stock, inputs))
        return set(variants)

    monkeypatch.setattr(runtime.Kernel, "__call__", spy)
    first = run((2, 7))
    assert first and [run(rows) for rows in [(1, 1), (1, 16)]] == [first, first]


@pytest.mark.gpu
@each_operation
def test_new_sizes_reuse_the_variant_compiled_for_one_row(build, compiled_variants):
    check(with_every_label(build(BF16, rows=(1, 1))))
    first = compiled_variants()
    for rows in [(2, 8), (3, 11), (16, 1), (1, 129), (5, 256)]:
        check(with_every_label(build(BF16, rows=rows)))
    assert any(first.values()) and compiled_variants() == first


@pytest.mark.gpu
@each_operation
def test_misaligned_pointers_and_odd_strides_after_aligned_ones(build, compiled_variants):
    case = build(BF16)
    for _ in range(2):  # the second round finds every variant in the cache
        check(case)
        check(case.laid_out(sliced), seed_layout=sliced)
    assert any(compiled_variants().values())


@pytest.mark.gpu
def test_alignment_and_stride_each_select_a_variant(compiled_variants):
    def odd_stride(x):
        return x.new_empty((*x.shape[:-1], WIDTH + 1))[..., :WIDTH].copy_(x)

    case = rms_norm(BF16)
    for count, changed in enumerate([case, case.changing(x=misaligned), case.changing(x=odd_stride)], start=1):
        check(changed)
        assert compiled_variants()["norm_forward"] == count


@pytest.mark.gpu
def test_a_cached_launch_follows_the_current_stream(launches):
    x = normal(33, WIDTH, dtype=BF16)
    expected, late = kernels.rms_norm(x), torch.zeros_like(x)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(50_000_000)
        found = kernels.rms_norm(late.copy_(x))
    torch.cuda.synchronize()
    assert_same_bits(found, expected)
    assert launches == ["norm_forward"] * 2


def test_launches_from_several_threads(launches):
    inputs = [normal(rows, WIDTH, dtype=BF16) for rows in range(20, 28)]
    with ThreadPoolExecutor(4) as pool:
        found = list(pool.map(kernels.rms_norm, inputs))
    assert_same_bits(found, [kernels.rms_norm(x) for x in inputs])
    assert launches == ["norm_forward"] * 16


@pytest.mark.parametrize(
    ("failure", "raised", "message"),
    [
        (
            OSError("read-only cache"),
            runtime.KernelError,
            "norm_forward could not .*\nOSError: read-only cache",
        ),
        (torch.OutOfMemoryError("no memory left"), torch.OutOfMemoryError, "^no memory left$"),
    ],
    ids=["is named", "out of memory passes through"],
)
def test_a_launch_that_fails(failure, raised, message, monkeypatch, compiled_variants):
    class Failing:
        def __getitem__(self, grid):
            raise failure

    monkeypatch.setattr(norm_kernels.norm_forward, "function", Failing())
    with pytest.raises(raised, match=message):
        kernels.rms_norm(normal(2, WIDTH))
