"""On an unvalidated GPU, each variant is checked once before it is used. See also dispatch/test_unvalidated.py."""

import os
import weakref
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
import torch
from torch.torch_version import TorchVersion

from liger_autopatch import kernels
from liger_autopatch.core import runtime
from liger_autopatch.core.tracing.isolation import collector_paused
from liger_autopatch.core.validation import comparison, first_use, samples, verdicts
from liger_autopatch.ops.activation.kernels import ActivationVariant
from liger_autopatch.ops.loss import launchers
from tests.ops.accuracy import assert_same_bits, check, random_like, step
from tests.ops.attention import bias_cases as biases
from tests.ops.attention import cases as attention
from tests.ops.catalogue import OPERATIONS
from tests.ops.loss import cases as losses
from tests.ops.mlp import cases as mlp
from tests.ops.norm import cases as norms
from tests.ops.rope import cases as rotary
from tests.ops.tensors import BF16, FP16, FP32, LAYOUTS, normal, sliced, transposed, uniform
from tests.support.compare import DEVICE
from tests.support.unvalidated import new_process, spoil, unvalidated

slow = pytest.mark.slow
QUICK = ("rms_norm", "cross_entropy", "fused_linear_cross_entropy", "lora", "residual_norm", "mlp")


@pytest.fixture
def checks(tmp_path, monkeypatch):
    with unvalidated(tmp_path) as checks:
        yield checks
        monkeypatch.undo()  # A test's patches lie on top of these.


def run(case, seed_layout=lambda seed: seed):
    inputs = case.inputs()
    return step(case, case.ours, inputs, [seed_layout(random_like(y)) for y in case.call(case.stock, inputs)])


def small_norm(rows=(2, 3), width=32):
    return norms.rms_norm(FP32, rows=rows, width=width)


@pytest.mark.parametrize(
    ("name", "dtype"),
    [
        pytest.param(name, dtype, marks=() if name in QUICK and dtype == BF16 else slow, id=f"{name}-{dtype}")
        for name in OPERATIONS
        for dtype in (BF16, FP32, FP16)
        if name != "lora" or dtype == BF16  # In the others it is all cuBLAS.
    ],
)
def test_a_right_operation_passes_on_the_variants_that_it_launches(checks, name, dtype):
    run(OPERATIONS[name](dtype))
    checks.assert_all_passed()


@slow
@pytest.mark.parametrize(
    "case",
    [
        attention.attention(BF16, softcap=30.0, dropout=0.1, size=72, value_size=16),
        attention.attention(BF16, rows=(2, 1), keys=1, dropout=0.1, stock=attention.sdpa),
        attention.attention(FP32, rows=(1, 9), stock=attention.like_cudnn),
        biases.biased(BF16),
        biases.flat(BF16, dropout=0.1),
        losses.fused_loss(BF16, softcap=30.0, label_smoothing=0.1, has_bias=True),
        losses.fused_loss(FP32, reduction="none", label_smoothing=0.1).but(autocast=BF16),
        mlp.whole_mlp(BF16, is_normed=True),
        mlp.whole_mlp(FP32, variant=ActivationVariant("relu")),
        norms.residual_norm(FP32, branch_dtype=BF16, copy_dtype=BF16, centered=True),
        *[OPERATIONS[name](BF16, has_state=True, starts=(3,)) for name in ("delta_rule", "selective_scan")],
        *[OPERATIONS[name](BF16, width=20).laid_out(transposed) for name in ("ssm_scan", "selective_scan")],
        *[rotary.rope(BF16).laid_out(layout) for layout in LAYOUTS[1:]],
        *[OPERATIONS["causal_conv"](BF16, rows=(2, n), starts=(3,)).changing(x=transposed) for n in (7, 16)],
    ],
)
def test_options_and_layouts_pass(checks, case):
    run(case)
    checks.assert_all_passed()


@pytest.mark.parametrize("options", [{}, {"reverse": True, "reduction": "none"}, {"beta": 0.3}])
def test_divergences_pass(checks, options):
    function = kernels.fused_linear_jsd if "beta" in options else kernels.fused_linear_kl_div
    student = [normal(rows, 16, dtype=BF16).requires_grad_() for rows in (3, 50)]
    function(*student, normal(3, 32, dtype=BF16), normal(50, 32, dtype=BF16), **options).sum().backward()
    checks.assert_all_passed()


@slow
def test_the_references_own_error_in_fp32_is_not_held_against_a_kernel(checks):
    """Over a large vocabulary it is 3e-4 in this gradient."""
    student = [normal(rows, 512).requires_grad_() for rows in (3, 32000)]
    kernels.fused_linear_jsd(*student, normal(3, 512), normal(32000, 512)).backward()
    checks.assert_all_passed()


@pytest.mark.parametrize("layout", [sliced, uniform])
def test_strided_inputs_and_gradients_get_checks_of_their_own(checks, layout):
    run(small_norm().changing(x=sliced), layout)
    checks.assert_all_passed()
    assert len(checks.faults) == 2


def test_calls_without_gradients_are_checked(checks):
    with torch.inference_mode():
        kernels.swiglu(normal(3, 16), normal(3, 16))
        kernels.rms_norm(normal(3, 16))
    checks.assert_all_passed()


def test_the_batch_changes_neither_the_sample_nor_its_size(checks):
    with mock.patch.object(comparison, "drawn", wraps=samples.drawn) as drawn:
        for rows in ((3, 500), (2, 5), (7, 16)):
            run(small_norm(rows))
    assert len(checks.faults) == 1
    assert drawn.call_args_list[0].args[0][1].x.shape == (2, samples.LENGTH, 32)
    run(small_norm(width=48))
    assert len(checks.faults) == 2


@pytest.mark.parametrize("kernel", ["norm_forward", "norm_backward"])
def test_a_public_function_with_a_wrong_kernel_computes_its_reference(checks, monkeypatch, kernel):
    spoil(monkeypatch, kernel)
    for _ in range(2):
        with pytest.warns(UserWarning, match="the Norm kernels failed their check"):
            check(small_norm().but(forward=(), backward=(), node=None))
        new_process()
    assert not checks.used and len(checks.faults) == 1


@slow
@pytest.mark.parametrize("loss", [losses.cross_entropy, losses.fused_loss])
def test_a_softmax_over_a_large_vocabulary_is_judged_in_the_gradient(checks, monkeypatch, loss):
    """The labels' own term is the larger one, and must not hide a fault in the other."""
    run(loss(BF16, rows=(3,), width=65536))
    checks.assert_all_passed()
    launch = launchers.gradients

    def halved(logits, targets, factors, *rest):
        return launch(logits, targets, type(factors)(factors[0] / 2, *factors[1:]), *rest)

    monkeypatch.setattr(launchers, "gradients", halved)
    with pytest.warns(UserWarning, match="failed their check.*gradient"):
        run(loss(BF16, rows=(3,), width=65536 + 16))


def test_a_variant_that_only_backward_meets_is_checked_there(checks, monkeypatch):
    spoil(monkeypatch, "norm_backward", lambda strides: any(stride % 16 for stride in strides))
    case = small_norm()
    inputs, seeds = case.inputs(), [sliced(normal(2, 3, 32))]
    torch.testing.assert_close(step(case, case.ours, inputs, seeds), step(case, case.stock, inputs, seeds))
    assert {name for name, *_ in checks.used} == {"norm_forward"}
    with pytest.warns(UserWarning, match="failed their check"):
        run(case)


@pytest.mark.parametrize("change", [None, "gpu", "triton", "source", "damage"])
def test_a_later_process_checks_again_only_after_a_change(checks, monkeypatch, tmp_path, change):
    run(small_norm())
    (file,) = tmp_path.glob("*/liger-autopatch-*.passed")
    if change == "gpu":
        monkeypatch.setattr(verdicts, "gpu_name", lambda _: "another")
    elif change == "triton":
        monkeypatch.setattr(runtime, "TRITON_VERSION", TorchVersion("99.0"))
    elif change == "source":
        monkeypatch.setattr(verdicts, "_source", lambda: "edited")
    elif change == "damage":
        file.write_bytes(b"\xff\x00")
    for _ in range(2):
        new_process()
        run(small_norm())
    checks.assert_all_passed()
    assert len(checks.faults) == (2 if change else 1)


def test_a_cache_that_cannot_be_written_costs_one_check_in_each_process(tmp_path):
    (tmp_path / "file").touch()
    with unvalidated(tmp_path / "file" / "cache") as checks:
        run(small_norm())
        run(small_norm())
        checks.assert_all_passed()
    assert len(checks.faults) == 1


def test_among_verdicts_written_at_once_a_failure_wins(monkeypatch, tmp_path):
    monkeypatch.setitem(os.environ, "TRITON_CACHE_DIR", str(tmp_path))

    def store_and_load(rank):
        verdicts.store(DEVICE, "sample", "wrong" if rank == 3 else verdicts.PASSED)
        return verdicts.load(DEVICE, "sample")

    with ThreadPoolExecutor(8) as ranks:
        assert set(ranks.map(store_and_load, range(64))) <= {"wrong", verdicts.PASSED}
    assert verdicts.load(DEVICE, "sample") == "wrong"


def test_a_check_that_runs_out_of_memory_does_not_stop_the_job(checks, monkeypatch, tmp_path):
    held = []

    def exhaust(x, dtype):
        held.append(weakref.ref(x))
        raise torch.OutOfMemoryError

    monkeypatch.setattr(comparison, "_widened", exhaust)
    with pytest.warns(UserWarning, match="too little memory") as caught, collector_paused():
        check(small_norm())
        check(small_norm())
        assert [x() for x in held] == [None]
    assert len(caught) == 1 and not list(tmp_path.glob("*/liger-autopatch-*"))


@pytest.mark.parametrize(
    ("capabilities", "triton", "expected"),
    [([(9, 0)] * 2, "3.6.0+git1", True), ([(9, 0)], "3.7.0", False), ([(9, 0), (8, 0)], "3.6.0", False)],
)
def test_only_hopper_with_triton_3_6_is_validated(monkeypatch, capabilities, triton, expected):
    with monkeypatch.context() as patch:
        patch.setattr(runtime, "INTERPRETED", False)
        patch.setattr(runtime, "TRITON_VERSION", TorchVersion(triton))
        patch.setattr(torch.cuda, "device_count", lambda: len(capabilities))
        patch.setattr(torch.cuda, "get_device_capability", capabilities.__getitem__)
        assert first_use.is_validated.__wrapped__() is expected


@pytest.mark.gpu
def test_nothing_is_checked_during_a_capture(checks):
    x, graph = normal(3, 32), torch.cuda.CUDAGraph()
    with runtime.without_kernels():
        expected = kernels.rms_norm(x)
    with torch.cuda.graph(graph):
        y = kernels.rms_norm(x)
    graph.replay()
    assert not checks.faults and not checks.used
    assert_same_bits(y, expected)
    kernels.rms_norm(x)
    checks.assert_all_passed()
