"""What the package relies on each private torch name for, and what happens when one is missing."""

import sys
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.overrides import TorchFunctionMode
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import liger_autopatch as la
from liger_autopatch import kernels
from liger_autopatch.core import _torch, runtime
from liger_autopatch.core._torch import Feature
from liger_autopatch.ops.attention import flash
from liger_autopatch.ops.moe import grouped_matmul
from tests.support.activation import activate_afresh
from tests.support.blocks import ran
from tests.support.compare import DEVICE
from tests.support.models import tiny_batch, tiny_model
from tests.support.processes import run
from tests.support.steps import run_step

aten = torch.ops.aten


class Counting(TorchFunctionMode):
    calls = 0

    def __torch_function__(self, func, types, args=(), kwargs=None):
        self.calls += 1
        return func(*args, **(kwargs or {}))


class Wrapper(torch.Tensor):
    """Answers everything with the level at which it was asked."""

    @classmethod
    def __torch_function__(cls, func, types, args=(), kwargs=None):
        return "function"

    @classmethod
    def __torch_dispatch__(cls, op, types, args=(), kwargs=None):
        return torch.tensor(7.0)


def test_no_name_is_missing():
    assert not _torch.missing and len(_torch.NAMES) > 40


def test_a_modules_call_has_a_frame_with_its_arguments():
    def look(module, args):
        frame = sys._getframe()
        while frame.f_code is not _torch.MODULE_CALL_CODE:
            frame = frame.f_back
        seen.extend(frame.f_locals[name] for name in ("self", "args", "kwargs"))

    module, seen = torch.nn.Identity(), []
    module.register_forward_pre_hook(look)
    module(input=1)
    assert seen == [module, (), {"input": 1}]


def test_flat_parameters_name_their_weights():
    from torch.distributed.fsdp._flat_param import FlatParameter, ParamInfo

    assert {"_param_infos", "_shapes"} <= set(FlatParameter.__annotations__)
    layer = nn.Linear(2, 3)
    flat = SimpleNamespace(_param_infos=[ParamInfo("weight", layer, "layer")], _shapes=[layer.weight.shape])
    assert _torch.flattened_weights(flat) == [(layer, "weight", (3, 2))]


def test_the_modules_of_wrappers():
    from torch.distributed._composable import replicate

    assert replicate.__module__ == _torch.REPLICATE_MODULE
    assert type(torch.compile(nn.Identity())).__module__.startswith(_torch.COMPILER_PACKAGE)


def test_autocast():
    assert not _torch.is_any_autocast_enabled()
    with torch.autocast(DEVICE.type, torch.bfloat16):
        assert _torch.is_any_autocast_enabled()
        with _torch.disable_autocast():
            assert not _torch.is_any_autocast_enabled()
            assert F.linear(*torch.ones(2, 1, 1, device=DEVICE)).dtype == torch.float32


def test_function_modes():
    assert not _torch.count_function_modes()
    with torch.device("cpu"), Counting() as mode:
        modes, count = _torch.function_modes(), _torch.count_function_modes()
        with _torch.disable_torch_function():
            torch.ones(1)
    assert count == 2 and isinstance(modes[0], _torch.DefaultDeviceMode) and modes[1] is mode and not mode.calls


def test_dispatch_modes():
    assert not _torch.count_dispatch_modes()
    with FlopCounterMode(display=False):
        assert _torch.count_dispatch_modes() == 1
        with _torch.disable_dispatch_modes():
            assert not _torch.count_dispatch_modes()


def test_tracing_and_transforms():
    seen = []

    def note(x):
        seen.append((bool(_torch.jit_tracing_state()), _torch.is_transforming()))
        return x.sum()

    note(torch.ones(1))
    torch.func.grad(note)(torch.ones(1))
    with torch.autograd.forward_ad.dual_level():
        note(torch.ones(1))
    assert seen == [(False, False), (False, True), (False, True)]
    if hasattr(torch.jit, "trace"):  # torch 2.16 has no TorchScript
        torch.jit.trace(note, torch.ones(1), check_trace=False)
        assert seen[3] == (True, False)


def test_storage_versions_and_gradient_hooks():
    x, seen = torch.ones(2, requires_grad=True), []
    torch.vmap(lambda row: seen.append(_torch.has_storage(row)) or row)(x)
    assert _torch.has_storage(x) and seen == [False]
    alias = x.detach()
    alias.mul_(2)
    assert _torch.version_of(x) == _torch.version_of(alias) == 1 and not _torch.gradient_hooks_of(x)
    handle = x.register_hook(torch.neg)
    _torch.gradient_hooks_of(x)[handle.id] = lambda grad: grad * 3  # the table is read as backward runs
    handle = x.register_post_accumulate_grad_hook(print)
    _torch.accumulation_hooks_of(x)[handle.id] = lambda leaf: seen.append(leaf.grad.tolist())
    x.sum().backward()
    assert x.grad.tolist() == seen[-1] == [3, 3]


def test_an_autograd_function():
    seen = []

    class Noting(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            seen.append(_torch.is_forward_ad_enabled())
            return x * 2

        @staticmethod
        def backward(ctx, grad):
            seen.append(_torch.is_graph_kept())
            return grad

    y = _torch.bare_apply(Noting)(torch.ones((), requires_grad=True))
    y.backward(retain_graph=True)
    y.backward()
    assert y.grad_fn.name() == "NotingBackward" and seen == [False, True, False] and _torch.is_forward_ad_enabled()


def test_an_assertion_on_the_device():
    _torch.assert_on_device(torch.tensor(True), "fine")
    with pytest.raises(RuntimeError, match="the message"):
        _torch.assert_on_device(torch.tensor(False), "the message")


def test_a_callback_runs_after_backward_and_raises_from_it():
    x = torch.ones(2, requires_grad=True)
    loss = x.sum()
    loss.grad_fn.register_prehook(lambda _: _torch.after_backward(lambda: x.grad[2]))
    with pytest.raises(IndexError):
        loss.backward()


def test_a_checkpoints_two_runs_share_a_frame():
    seen = []

    def region(x):
        pack = _torch.saved_tensors_hooks(True)[0]
        seen.append((pack.__module__, *_torch.checkpoint_frame(pack)))
        return x.sin()

    assert _torch.saved_tensors_hooks(True) is None
    checkpoint(region, torch.ones((), requires_grad=True), use_reentrant=False).backward()
    frame = seen[0][1]
    assert frame is not None
    assert seen == [("torch.utils.checkpoint", frame, False), ("torch.utils.checkpoint", frame, True)]


def test_a_region_knows_its_function():
    seen = []

    def region(x):
        seen.append(_torch.checkpointed_function(_torch.saved_tensors_hooks(True)[0]))
        return x.sin()

    checkpoint(region, torch.ones((), requires_grad=True), use_reentrant=False)
    assert seen == [region]


@pytest.mark.parametrize("stops_early", [False, True])
def test_a_recomputation_ends_as_it_saves_its_last_tensor(stops_early):
    seen = []

    def region(x):
        frame, _ = _torch.checkpoint_frame(_torch.saved_tensors_hooks(True)[0])
        y = x.sin().cos()
        seen.append((len(_torch.saved_by_frame(frame)), _torch.stops_early(frame)))
        return y

    with torch.utils.checkpoint.set_checkpoint_early_stop(stops_early):
        checkpoint(region, torch.ones((), requires_grad=True), use_reentrant=False).backward()
    assert seen == [(2, stops_early)] * (1 if stops_early else 2)


@pytest.mark.parametrize("kind", ["forward", "forward_pre", "full_backward", "full_backward_pre", "backward"])
@pytest.mark.parametrize("is_global", [False, True])
def test_hooks(kind, is_global, monkeypatch):
    monkeypatch.setattr(nn.modules.module, "_global_is_full_backward_hook", None)  # torch never resets it
    module = nn.Linear(1, 1)
    register = getattr(nn.modules.module, f"register_module_{kind}_hook")
    with (register if is_global else getattr(module, f"register_{kind}_hook"))(print):
        assert not _torch.is_unhooked(module) and _torch.has_node_hooks(module) == (kind == "backward")
        assert _torch.has_pre_hooks(module) == (kind == "forward_pre" and not is_global)
    assert _torch.is_unhooked(module) and not _torch.has_node_hooks(module)


def test_a_modules_state():
    module = nn.Sequential(nn.BatchNorm1d(1))
    assert list(module._modules) == ["0"] and "weight" in module[0]._parameters and "running_var" in module[0]._buffers
    shared = _torch.shared_by_replicas(module)
    assert _torch.shared_by_replicas(module._replicate_for_data_parallel()) is shared
    assert _torch.shared_by_replicas(module[0]) is not shared
    setattr(module, _torch.COMPILED_CALL, lambda: "compiled")
    assert module() == "compiled" and not _torch.is_unhooked(module)


def test_a_skipped_frame_is_not_compiled_and_sees_dynamo():
    graphs, seen = [], []

    def skipped(x):
        seen.append(bool(_torch.dynamo_callback()))
        return x.sin()

    _torch.skip_frames(skipped.__code__)
    skipped(torch.ones(1))
    torch.compile(skipped, backend=lambda graph, _: graphs.append(graph) or graph)(torch.ones(1))
    assert seen == [False, True] and not graphs


def test_the_compile_context():
    seen = []
    torch.compile(lambda x: x + 1, backend=lambda graph, _: seen.append(_torch.compile_context()) or graph)(
        torch.ones(1)
    )
    assert seen[0] is not None and _torch.compile_context() is None


def test_a_wrapper_subclass():
    x = _torch.make_wrapper_subclass(Wrapper, (2, 3), (3, 1), 0, dtype=torch.float32, device="cpu")
    assert x.sin() == "function"
    with _torch.disable_subclass_functions():
        assert x.sin() == 7
        _torch.forbid_data_ptr(x)
        with pytest.raises(RuntimeError, match="data pointer"):
            x.data_ptr()
        with _torch.disable_subclass_dispatch():
            x.transpose_(0, 1)
        assert x.shape == (3, 2)


def test_a_subclass_that_operations_do_not_see():
    class Unseen(torch.Tensor):
        __torch_function__ = _torch.no_torch_function

    assert type(torch.ones(1).as_subclass(Unseen).sin()) is torch.Tensor


def test_aten_operations():
    x = torch.randn(2, 3)
    assert _torch.aten_to_copy(x, dtype=torch.float64).dtype == torch.float64
    assert _torch.aten_unsafe_view(x, [6]).data_ptr() == x.data_ptr()
    assert torch.equal(_torch.aten_softmax(x, -1, False), x.softmax(-1))
    assert torch.equal(_torch.aten_log_softmax(x, -1, False), x.log_softmax(-1))
    composite = [
        _torch.has_kernel_for_key(op.name(), "CompositeImplicitAutograd")
        for op in (aten.reshape.default, aten.sin.default)
    ]
    assert composite == [True, False]


@pytest.mark.gpu
def test_the_current_device_and_stream():
    with torch.cuda.stream(stream := torch.cuda.Stream()):
        assert _torch.current_device() == torch.cuda.current_device()
        assert _torch.current_raw_stream(_torch.current_device()) == stream.cuda_stream


@pytest.mark.gpu
def test_a_grouped_matmul_with_an_empty_group():
    if not grouped_matmul.is_torchs_right(runtime.describe_device(DEVICE), torch.__version__):
        pytest.skip("torch's grouped matmul is not used here")
    rows, ends = torch.ones(16, 8, dtype=torch.bfloat16, device=DEVICE), torch.tensor([0, 16], device=DEVICE).int()
    assert _torch.grouped_mm(rows.t(), rows, offs=ends).amax((1, 2)).tolist() == [0, 16]


@pytest.mark.parametrize("function", [_torch.flash_forward, _torch.flash_backward], ids=str)
def test_flash_attention_takes_documents_and_a_window(function):
    names = " ".join(argument.name for argument in function._schema.arguments)
    assert "cum_seq_q cum_seq_k max_q max_k dropout_p is_causal" in names
    assert "scale window_size_left window_size_right" in names


@pytest.mark.gpu
def test_flash_attention_gives_a_natural_logsumexp_for_each_head_and_token():
    if not flash.is_known(runtime.describe_device(DEVICE), torch.__version__):
        pytest.skip("torch's flash kernel is not used here")
    x, starts = torch.zeros(5, 2, 8, dtype=torch.bfloat16, device=DEVICE), torch.tensor([0, 3, 5], device=DEVICE).int()
    lse = _torch.flash_forward(x, x, x, starts, starts, 3, 3, 0.0, True, False, window_size_left=1)[1]
    assert lse.exp().round().tolist() == [[1, 2, 2, 1, 2]] * 2


@pytest.mark.parametrize(
    ("feature", "off", "on"),
    [
        (Feature.KERNELS, {"rms_norm", "rope", "swiglu", "fused_linear_cross_entropy"}, set()),
        (Feature.LOSSES, {"fused_linear_cross_entropy", "cross_entropy"}, {"swiglu", "residual_norm"}),
        (Feature.DEFERRED_LOGITS, {"fused_linear_cross_entropy", "cross_entropy"}, {"swiglu", "residual_norm"}),
        (Feature.LAYERS, {"residual_norm"}, {"rms_norm", "fused_linear_cross_entropy"}),
    ],
    ids=lambda value: value.name if isinstance(value, Feature) else "",
)
def test_a_missing_name_turns_off_its_feature_with_one_warning(feature, off, on, monkeypatch, capsys):
    model = tiny_model("llama", use_cache=False)
    stock = run_step(model, tiny_batch(model))
    activate_afresh()
    la.deactivate()
    monkeypatch.setitem(_torch.missing, feature, "torch._gone")
    la.activate()
    for _ in range(2):
        torch.testing.assert_close(run_step(model, tiny_batch(model)), stock)
    x = torch.randn(3, 8, device=DEVICE)
    torch.testing.assert_close(kernels.rms_norm(x), F.rms_norm(x, (8,), eps=1e-6))
    (warning,) = [line for line in capsys.readouterr().err.splitlines() if "warning" in line]
    assert f"has no torch._gone, so {feature.value}" in warning
    assert on <= set(ran()) and off.isdisjoint(ran())


WITHOUT_ANY_NAME = """
import pkgutil, torch
find = pkgutil.resolve_name
pkgutil.resolve_name = lambda name: find(name + "_gone" * name.startswith("torch"))
from liger_autopatch import hook
hook.start()
from tests.support.models import tiny_batch, tiny_model
model = tiny_model("llama")
model(**tiny_batch(model)).loss.backward()
"""


def test_transformers_imports_and_trains_if_every_name_is_missing():
    result = run(sys.executable, "-c", WITHOUT_ANY_NAME, LIGER_KERNELS="all")
    assert result.returncode == 0, result.stderr
    assert result.stderr.count("liger-autopatch: warning") == 1 and "every kernel is off" in result.stderr


def test_multiplying_each_by_one_gives_copies_with_memory_of_their_own():
    tensors = list(torch.randn(3, 4, device=DEVICE))
    copies = _torch.multiply_each(tensors, 1)
    assert all(map(torch.equal, copies, tensors))
    assert len({x.untyped_storage().data_ptr() for x in (*copies, tensors[0])}) == 4


def test_copy_each_takes_mixed_dtypes_and_strides():
    values = [torch.randn(4, 6, device=DEVICE), torch.ones((), device=DEVICE).bfloat16().expand(3, 2)]
    values.append(values[0] > 0)
    targets = [x.new_zeros(len(x), 8)[:, : x.shape[1]] for x in values]
    _torch.copy_each(targets, values)
    assert all(map(torch.equal, targets, values))


def test_storage_at_shares_memory_and_does_not_own_it():
    x = torch.arange(4.0, device=DEVICE)
    alias = x.new_empty(0).set_(_torch.storage_at(x.data_ptr(), x.device, 16), 1, (3,), (1,))
    x.mul_(2)
    assert alias.tolist() == [2, 4, 6]
    del alias
    assert x.tolist() == [0, 2, 4, 6]


def test_selective_checkpointings_modes_can_be_taken_off_the_stack_and_put_back():
    seen = []
    modes = torch.utils.checkpoint.create_selective_checkpoint_contexts(lambda _, op, *args: bool(seen.append(op)))
    assert tuple(map(type, modes)) == _torch.SELECTIVE_MODES
    x = torch.ones(2)
    with modes[0]:
        assert _torch.dispatch_mode_at(0) is modes[0]
        mode = _torch.pop_dispatch_mode(None)
        x.cos()
        _torch.push_dispatch_mode(mode)
        x.sin()
    assert seen == [torch.ops.aten.sin.default]


def test_a_node_knows_its_results_dtypes_and_a_running_profiler_shows():
    assert _torch.gradient_dtypes(torch.ones(2, requires_grad=True).bfloat16().grad_fn) == [torch.bfloat16]
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]):
        assert _torch.is_profiling()
    assert not _torch.is_profiling()
