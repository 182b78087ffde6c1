"""What happens when sandboxed code calls a module.

A layer's recording looks inside every child, and so allows no hooks, and only wrappers that pass a call on.
A pattern's treats a child with weights or hooks as opaque: the call is one node, and its plan makes the real call.
It does look inside a child without state whose only hooks are ZeRO-3's. Those hooks are then a node of their own.
"""

from __future__ import annotations

import types
from collections.abc import Callable

from torch import Tensor, nn

from liger_autopatch.core import _torch
from liger_autopatch.core.parallelism import parallelism_of
from liger_autopatch.core.runtime import matmul_dtype
from liger_autopatch.core.trees import leaves_of
from liger_autopatch.core.zero_hooks import has_only_zero_hooks
from .attributes import bind, class_member
from .library import closure_of, home
from .modules import WIDTH_NAMES, output_width
from .proxies import GuardSource
from .recording import Abort
from .sandbox import Sandbox
from .traces import node_of

MODULE_CALL = nn.Module.__call__
_CONTAINERS = (nn.ModuleDict, nn.ModuleList, nn.Sequential, nn.ParameterDict)


def _has_idle_hooks(state: dict) -> bool:
    """transformers leaves hooks on a model once it has been asked for inner outputs. Each collects only if asked."""
    after_forward, *others = _torch.hooks_in(state)
    for hook in after_forward.values():
        if type(hook) is not types.FunctionType or home(hook) != "transformers.utils.output_capturing":
            return False
        cells, collector = closure_of(hook), hook.__globals__.get("_active_collector")
        if "key" not in cells or collector is None or cells["key"].cell_contents in (collector.get() or ()):
            return False
    return not any(others)


def require_unhooked(sandbox: Sandbox, source: GuardSource, call: tuple[tuple, dict] | None = None) -> None:
    """Covers the module's own hooks, and allows a wrapper that passes `call` on. A layer guards global hooks once."""
    guards, own = sandbox.guards, vars(source.value)
    state = guards.bind(f"{source.variable}.__dict__")
    tables = " or ".join(f"{state}[{name!r}]" for name in _torch.HOOK_TABLES)
    is_hooked = guards.require(tables, any(_torch.hooks_in(own)))
    if is_hooked and not guards.require(f"{guards.constant(_has_idle_hooks)}({state})", _has_idle_hooks(own)):
        raise Abort(f"{source.label} has a hook{parallelism_of(source.value)}")
    if "forward" in own and call is not None and sandbox.skips_wrapper is not None:
        if not sandbox.skips_wrapper(sandbox, source, *call):
            under = parallelism_of(source.value)
            raise Abort(f"{source.label} has a forward of its own that does more than pass the call on{under}")
    elif guards.require(f"'forward' in {state}", "forward" in own):
        raise Abort(f"{source.label} has a forward of its own{parallelism_of(source.value)}")
    compiled = f"{_torch.COMPILED_CALL!r} in {state} and {state}[{_torch.COMPILED_CALL!r}]"
    if guards.require(compiled, bool(own.get(_torch.COMPILED_CALL))):
        raise Abort(f"{source.label} is compiled")


def call_module(sandbox: Sandbox, source: GuardSource, args: tuple, kwargs: dict) -> object:
    recorder = sandbox.recorder
    if recorder.limits is None:
        require_unhooked(sandbox, source, (args, kwargs))
    elif not (isinstance(source.value, nn.Module) and _is_unhooked(sandbox, source, source.value)):
        raise Abort(f"{source.label} has a hook")
    forward: Callable[..., object] = _class_forward(sandbox, source)  # type: ignore[assignment]
    if recorder.limits or not source.path:  # It serves as a function, so its operations count as its caller's.
        return forward(*args, **kwargs)
    caller, recorder.owner = recorder.owner, source.path
    if not caller and sandbox.shared.collect_writes():  # Steps would skip a write by the layer's own forward.
        recorder.has_steps = False
    given = [(value, len(value)) for value in (*args, *kwargs.values()) if type(value) in (list, dict, set)]
    try:
        result = forward(*args, **kwargs)
    finally:
        recorder.owner = caller
    if caller:
        return result
    sandbox.shared.collect_writes()
    # A child may fill a list that the layer made, and a step would not pass the same list on.
    recorder.has_steps &= all(id(value) in recorder.passed for value, _ in given)
    recorder.has_steps &= class_member(type(source.value), "__call__") is MODULE_CALL
    return recorder.add_call(source.path, result, args, kwargs)


def _class_forward(sandbox: Sandbox, source: GuardSource) -> object:
    kind = type(source.value)
    if "forward" in vars(source.value):  # Its wrapper only passes the call on.
        return bind(sandbox, source, kind, "forward", class_member(kind, "forward"))
    return sandbox.read(source, "forward")


def _is_unhooked(sandbox: Sandbox, source: GuardSource, module: nn.Module) -> bool:
    condition = f"{sandbox.guards.constant(_torch.is_unhooked)}({source.variable})"
    return sandbox.guards.require(condition, _torch.is_unhooked(module))


def is_opaque(sandbox: Sandbox, source: GuardSource) -> bool:
    """A child with no state and no hooks is only a function, so even a pattern's recording looks inside it."""
    module = source.value
    if sandbox.recorder.limits is None or not source.path or not isinstance(module, nn.Module):
        return False
    return (_has_state(module) and type(module) not in _CONTAINERS) or not _is_unhooked(sandbox, source, module)


def _has_state(module: nn.Module) -> bool:
    return bool(module._parameters or module._buffers or module._modules or hasattr(module, "weight"))


def call_opaque(sandbox: Sandbox, source: GuardSource, args: tuple, kwargs: dict) -> object:
    """Assumes that a linear layer changes the width, and that any other child returns a tensor like its input."""
    child, x = source.value, next(filter(node_of, leaves_of((args, kwargs))), None)
    assert isinstance(child, nn.Module)
    if not isinstance(x, Tensor):
        raise Abort(f"it calls {source.label} without a tensor")
    if len(args) == 1 and args[0] is x and not kwargs and not _has_state(child):
        condition = f"{sandbox.guards.constant(has_only_zero_hooks)}({source.variable})"
        if sandbox.guards.require(condition, has_only_zero_hooks(child)):
            with _torch.disable_torch_function():
                hooked = sandbox.recorder.add("hooks", source.path, x.new_zeros(x.shape), args, kwargs)
            return _class_forward(sandbox, source)(hooked)  # type: ignore[operator]
    for name in (name for name in WIDTH_NAMES if hasattr(child, name)):
        sandbox.guards.require_same(f"{source.variable}.{name}", getattr(child, name))
    with _torch.disable_torch_function():
        width = output_width(child)
        result = x.new_zeros(x.shape) if width is None else x.new_zeros((*x.shape[:-1], width), dtype=matmul_dtype(x))
        return sandbox.recorder.add("call", source.path, result, args, kwargs)
