"""Every private torch name that the package uses. `tests/core/test_torch_contracts.py` tests each.

A name that this torch lacks becomes a placeholder, so importing never fails. The feature that needs it is then off:
its code asks `lacks` first.
"""

from __future__ import annotations

import enum
import inspect
import operator
import pkgutil
import types
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any, NoReturn

import torch
from torch import nn

from liger_autopatch import reporting

if TYPE_CHECKING:
    from torch._ops import OpOverload as OpOverload
else:
    OpOverload = object


class Feature(enum.Enum):
    """What a missing name turns off. The value completes the warning."""

    KERNELS = "every kernel is off"
    LOSSES = "the loss kernels are off"
    DEFERRED_LOGITS = "models compute their full logits and their own loss"
    LAYERS = "layers get no plan and no residual_norm"
    GROUPED_GEMM = "experts use this package's own grouped matmuls"
    FLASH_ATTENTION = "attention uses only this package's own kernel"
    REPLAY = "no layer is replayed"
    COMPARING = "--compare does not profile, and allows for the rounding of half precision"
    SELECTIVE = "no kernel runs under selective checkpointing"


NAMES: dict[str, Feature] = {}  # the dotted path of every name that is looked up
missing: dict[Feature, str] = {}  # the first name that each feature lacks


def lacks(feature: Feature) -> str | None:
    """Why the feature is off, or None if it is on. Warns the first time."""
    if not missing or feature not in missing:
        return None
    reason = f"torch {torch.__version__} has no {missing[feature]}"
    reporting.warn_once(feature.name, f"{reason}, so {feature.value}")
    return reason


def _find(path: str, feature: Feature) -> Any:
    NAMES[path] = feature
    try:
        return pkgutil.resolve_name(path)
    except (ImportError, AttributeError):
        missing.setdefault(feature, path)

    def placeholder(*args: object, **kwargs: object) -> NoReturn:
        raise RuntimeError(f"torch {torch.__version__} has no {path}")

    return placeholder


def _require(is_there: bool, name: str, feature: Feature) -> None:
    """Registers a name that is reached through an object, and so cannot be imported."""
    NAMES[name] = feature
    if not is_there:
        missing.setdefault(feature, name)


# Modes of the current thread.

is_any_autocast_enabled = _find("torch._C._is_any_autocast_enabled", Feature.KERNELS)
disable_autocast = _find("torch._C._DisableAutocast", Feature.KERNELS)
disable_torch_function = _find("torch._C.DisableTorchFunction", Feature.KERNELS)
count_dispatch_modes = _find("torch._C._len_torch_dispatch_stack", Feature.KERNELS)
count_function_modes = _find("torch._C._len_torch_function_stack", Feature.KERNELS)
function_modes = _find("torch.overrides._get_current_function_mode_stack", Feature.KERNELS)
DefaultDeviceMode = _find("torch.utils._device.DeviceContext", Feature.KERNELS)
jit_tracing_state = _find("torch._C._get_tracing_state", Feature.KERNELS)
_are_transforms_active = _find("torch._C._are_functorch_transforms_active", Feature.KERNELS)
_find("torch.autograd.forward_ad._current_level", Feature.KERNELS)


def is_transforming() -> bool:
    """Whether a torch.func transform or forward-mode differentiation is active."""
    return _are_transforms_active() or torch.autograd.forward_ad._current_level >= 0


# Tensors and autograd.

has_storage = _find("torch._C._has_storage", Feature.KERNELS)
_find("torch.Tensor._version", Feature.KERNELS)
_find("torch.Tensor._backward_hooks", Feature.KERNELS)
_find("torch.Tensor._post_accumulate_grad_hooks", Feature.KERNELS)
accumulation_hooks_of: Callable[[torch.Tensor], dict | None] = operator.attrgetter("_post_accumulate_grad_hooks")
version_of: Callable[[torch.Tensor], int] = operator.attrgetter("_version")
gradient_hooks_of: Callable[[torch.Tensor], dict | None] = operator.attrgetter("_backward_hooks")
no_torch_function = _find("torch._C._disabled_torch_function_impl", Feature.LAYERS)
is_graph_kept = _find("torch._C._autograd._get_current_graph_task_keep_graph", Feature.KERNELS)
assert_on_device = _find("torch._assert_async", Feature.LOSSES)
after_backward = _find("torch.autograd:Variable._execution_engine.queue_callback", Feature.LOSSES)
grouped_mm = _find("torch._grouped_mm", Feature.GROUPED_GEMM)
multiply_each = _find("torch._foreach_mul", Feature.REPLAY)
storage_at = _find("torch._C._construct_storage_from_data_pointer", Feature.REPLAY)
current_backward = _find("torch._C._current_graph_task_id", Feature.REPLAY)  # It is -1 outside a backward pass.
stall_gpu = _find("torch.cuda._sleep", Feature.REPLAY)
copy_each = _find("torch._foreach_copy_", Feature.REPLAY)
flash_forward = _find("torch:ops.aten._flash_attention_forward.default", Feature.FLASH_ATTENTION)
flash_backward = _find("torch:ops.aten._flash_attention_backward.default", Feature.FLASH_ATTENTION)


def versions_of(tensors: Iterable[torch.Tensor | None]) -> list[int]:
    """The version counters of the tensors that have one. Inference tensors do not."""
    return [x._version for x in tensors if x is not None and not x.is_inference()]


def bare_apply(function: type[torch.autograd.Function]) -> Callable[..., Any]:
    """`function.apply` without its Python preamble for torch.func, which costs microseconds of CPU time a call."""
    return super(torch.autograd.Function, function).apply  # type: ignore[misc]


# Checkpointing. torch's two pack hooks, for a region's first run and for its recomputation, both close over its frame.

saved_tensors_hooks = _find("torch._C._autograd._top_saved_tensors_default_hooks", Feature.KERNELS)
for _hook, _variable in (("_checkpoint_hook", "frame"), ("_recomputation_hook", "target_frame_ref")):
    _code = getattr(_find(f"torch.utils.checkpoint.{_hook}", Feature.KERNELS).__init__, "__code__", None)
    _require(_variable in getattr(_code, "co_cellvars", ()), f"{_hook}'s {_variable}", Feature.KERNELS)


_frame_names = _find("torch.utils.checkpoint._CheckpointFrame", Feature.KERNELS).__init__
for _name in ("weak_holders", "early_stop"):
    _code = getattr(_frame_names, "__code__", None)
    _require(_name in getattr(_code, "co_names", ()), f"_CheckpointFrame's {_name}", Feature.KERNELS)
saved_by_frame: Callable[[object], list] = operator.attrgetter("weak_holders")  # one item per saved tensor
stops_early: Callable[[object], bool] = operator.attrgetter("early_stop")


def checkpoint_frame(pack: Callable[..., object]) -> tuple[object | None, bool]:
    """The frame of the region that a pack hook of torch.utils.checkpoint serves, and whether it is recomputing."""
    pack = inspect.unwrap(pack)
    cells = dict(zip(pack.__code__.co_freevars, pack.__closure__ or (), strict=True))
    if "target_frame_ref" in cells:
        return cells["target_frame_ref"].cell_contents(), True
    return cells["frame"].cell_contents if "frame" in cells else None, False


def checkpointed_function(pack: Callable[..., object]) -> object:
    """The function that the pack hook's region was given, or None if this torch keeps it elsewhere."""
    rerun = getattr(checkpoint_frame(pack)[0], "recompute_fn", None)
    names = rerun.__code__.co_freevars if isinstance(rerun, types.FunctionType) else ()
    return rerun.__closure__[names.index("fn")].cell_contents if "fn" in names else None  # type: ignore[union-attr, index]


SELECTIVE_MODES = tuple(
    _find(f"torch.utils.checkpoint._{run}TorchDispatchMode", Feature.SELECTIVE) for run in ("Caching", "Cached")
)
dispatch_mode_at = _find("torch._C._get_dispatch_stack_at", Feature.SELECTIVE)
pop_dispatch_mode = _find("torch._C._pop_torch_dispatch_stack", Feature.SELECTIVE)
push_dispatch_mode = _find("torch._C._push_on_torch_dispatch_stack", Feature.SELECTIVE)


# Modules. The rest of the package reads `_modules`, `_parameters` and `_buffers` directly: they are on every hot path.

HOOK_TABLES = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")
hooks_in: Callable[[dict], tuple[dict, ...]] = operator.itemgetter(*HOOK_TABLES)  # It takes a module's `__dict__`.
for _name in ("_modules", "_parameters", "_buffers", "_is_full_backward_hook", *HOOK_TABLES):
    _require(_name in vars(nn.Module()), f"nn.Module's {_name}", Feature.KERNELS)
_find("torch.nn.Module._compiled_call_impl", Feature.KERNELS)
COMPILED_CALL = "_compiled_call_impl"  # If a module has one, a call runs it in place of hooks and forward.
uncompiled_call: Callable[[nn.Module], Callable[..., object]] = operator.attrgetter("_call_impl")
MODULE_CALL_CODE = getattr(_find("torch.nn.Module._call_impl", Feature.KERNELS), "__code__", None)
_GLOBAL_HOOKS = tuple(_find(f"torch.nn.modules.module._global{name}", Feature.KERNELS) for name in HOOK_TABLES)
_GLOBAL_BACKWARD_HOOKS = _find("torch.nn.modules.module._global_backward_hooks", Feature.KERNELS)
_find("torch.nn.modules.module._global_is_full_backward_hook", Feature.KERNELS)


def is_unhooked(module: nn.Module) -> bool:
    """Whether calling the module does nothing but run its class's `forward`."""
    state = module.__dict__
    return not (
        state["_forward_hooks"]
        or state["_forward_pre_hooks"]
        or state["_backward_hooks"]
        or state["_backward_pre_hooks"]
        or "forward" in state
        or state.get("_compiled_call_impl")
        or any(_GLOBAL_HOOKS)
    )


def is_unhooked_but_for(module: nn.Module, is_allowed: Callable[[object], bool]) -> bool:
    """Like `is_unhooked`, except that the module may have such hooks."""
    state = module.__dict__
    if "forward" in state or state.get(COMPILED_CALL) or any(_GLOBAL_HOOKS):
        return False
    return all([is_allowed(hook) for table in hooks_in(state) for hook in table.values()])


def has_only_own_forward(module: nn.Module) -> bool:
    """Whether the instance has a `forward` of its own, and nothing else that `is_unhooked` looks for."""
    state = module.__dict__
    return "forward" in state and not (any(hooks_in(state)) or state.get(COMPILED_CALL) or any(_GLOBAL_HOOKS))


def backward_hook_tables(module: nn.Module) -> tuple[dict, ...]:
    return module._backward_hooks, module._backward_pre_hooks


def has_pre_hooks(module: nn.Module) -> bool:
    return bool(module._forward_pre_hooks)


def has_node_hooks(module: nn.Module) -> bool:
    """Whether `register_backward_hook` is in use. Such a hook sees the autograd node of the module's last operation."""
    state = module.__dict__
    own = state["_backward_hooks"] and not state.get("_is_full_backward_hook")
    return bool(own or (_GLOBAL_BACKWARD_HOOKS and not nn.modules.module._global_is_full_backward_hook))


def shared_by_replicas(module: nn.Module) -> object:
    """An object that lives as long as the module, and that DataParallel's replicas of it hold too."""
    return module.__dict__.get("_forward_hooks")


# Distributed training. Importing FSDP is slow, so its names are not looked up here. Without them, `unpad` falls back.

REPLICATE_MODULE = "torch.distributed._composable.replicate"


def is_managed_by_fsdp(module: nn.Module) -> bool:
    """FSDP 1 and 2 both mark every module that they shard. Its weights cannot tell: they look plain while it runs."""
    return "_is_fsdp_managed_module" in module.__dict__


def flattened_weights(flat: Any) -> list[tuple[nn.Module, str, torch.Size]]:
    """The module, name and shape of each weight in one of FSDP 1's flat parameters."""
    return [(info.module, info.param_name, shape) for info, shape in zip(flat._param_infos, flat._shapes, strict=True)]


# Precision.


def allows_tf32() -> bool:
    matmul = torch.backends.cuda.matmul  # Where `fp32_precision` exists, reading `allow_tf32` can raise.
    return matmul.fp32_precision == "tf32" if hasattr(matmul, "fp32_precision") else matmul.allow_tf32


# `liger-run --compare`.

is_profiling = _find("torch._C._autograd._profiler_enabled", Feature.COMPARING)
_find("torch.autograd.graph.Node._input_metadata", Feature.COMPARING)


def gradient_dtypes(node: Any) -> list[torch.dtype]:
    """The dtypes of the outputs of the operation that made this node."""
    return [metadata.dtype for metadata in node._input_metadata]


# torch.compile.

COMPILER_PACKAGE = "torch._dynamo"  # It defines the class of a compiled module.
DISABLING_MODULES = "torch._compile", "torch._dynamo.eval_frame"  # Their wrappers keep dynamo out of `checkpoint`.
dynamo_callback = _find("torch._C._dynamo.eval_frame.get_eval_frame_callback", Feature.KERNELS)
_FrameStrategy = _find("torch._C._dynamo.eval_frame._FrameExecStrategy", Feature.KERNELS)
_FrameAction = _find("torch._C._dynamo.eval_frame._FrameAction", Feature.KERNELS)
_set_strategy = _find("torch._C._dynamo.eval_frame.set_code_exec_strategy", Feature.KERNELS)


def skip_frames(code: types.CodeType) -> None:
    """Keep dynamo from compiling this code when it meets it after a graph break. What the code calls is not skipped."""
    _set_strategy(code, _FrameStrategy(_FrameAction.SKIP, _FrameAction.DEFAULT))


# Launching and capturing. A build of torch for CPUs has none of these names, and needs none.

if torch.backends.cuda.is_built():
    current_device = _find("torch._C._cuda_getDevice", Feature.KERNELS)
    current_raw_stream = _find("torch._C._cuda_getCurrentRawStream", Feature.KERNELS)
    end_allocating_to_pool = _find("torch._C._cuda_endAllocateToPool", Feature.REPLAY)
    release_pool = _find("torch._C._cuda_releasePool", Feature.REPLAY)

# Tensor subclasses.

disable_subclass_functions = _find("torch._C.DisableTorchFunctionSubclass", Feature.KERNELS)
disable_subclass_dispatch = _find("torch._C._DisableTorchDispatch", Feature.DEFERRED_LOGITS)
disable_dispatch_modes = _find("torch.utils._python_dispatch._disable_current_modes", Feature.DEFERRED_LOGITS)
make_wrapper_subclass = _find("torch.Tensor._make_wrapper_subclass", Feature.DEFERRED_LOGITS)
forbid_data_ptr = _find("torch._C._set_throw_on_mutable_data_ptr", Feature.DEFERRED_LOGITS)
has_kernel_for_key = _find("torch._C._dispatch_has_kernel_for_dispatch_key", Feature.DEFERRED_LOGITS)
is_forward_ad_enabled = _find("torch._C._is_fwd_grad_enabled", Feature.DEFERRED_LOGITS)
compile_context = _find("torch._guards.CompileContext.try_get", Feature.DEFERRED_LOGITS)
aten_to_copy = _find("torch:ops.aten._to_copy.default", Feature.DEFERRED_LOGITS)
aten_unsafe_view = _find("torch:ops.aten._unsafe_view.default", Feature.DEFERRED_LOGITS)
aten_softmax = _find("torch:ops.aten._softmax.default", Feature.DEFERRED_LOGITS)
aten_log_softmax = _find("torch:ops.aten._log_softmax.default", Feature.DEFERRED_LOGITS)
