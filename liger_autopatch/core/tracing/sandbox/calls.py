"""What happens when sandboxed code calls something from outside."""

from __future__ import annotations

import contextvars
import functools
import inspect
import logging
import types
from collections.abc import Callable
from typing import TYPE_CHECKING

import torch
from torch import nn

from liger_autopatch.core import _torch
from liger_autopatch.core.tracing.fallbacks import BOUNDARIES, IMPLEMENTATION, chosen_package, fallback_of
from liger_autopatch.core.tracing.graph import Node
from liger_autopatch.core.tracing.probe import Call
from liger_autopatch.core.tracing.quantised import is_forward as is_quantised_forward
from liger_autopatch.core.tracing.sizes import Abort
from liger_autopatch.core.tracing.trusted import closure_of, home
from . import blocks, cache, quantised
from .attributes import MISSING, bind, class_member
from .functions import copy_function, has_handlers, real
from .library import QUERIES, is_among, is_atom, is_transformers
from .proxies import Source, source_of
from .recorder import trace_of

if TYPE_CHECKING:
    from .watcher import Sandbox

_MODULE_CALL = nn.Module.__call__


def special_attribute(sandbox: Sandbox, source: Source, name: str) -> Callable[..., object] | None:
    """The methods that are not run as they are written."""
    value = source.value
    if cache.is_cache(value) and name != "__class__":
        if name != "update":
            raise cache.refusal(value)
        return functools.partial(cache.update, sandbox, source)
    if isinstance(value, logging.Logger):
        if not name.endswith("_once"):
            raise Abort(f"it logs ({source.label}.{name})")
        return functools.partial(_log_once, sandbox)
    if isinstance(value, contextvars.ContextVar) and name in ("get", "set", "reset"):
        return functools.partial(_use_variable, sandbox, source, name)
    if name == "apply" and isinstance(value, type) and issubclass(value, torch.autograd.Function):
        return functools.partial(blocks.apply_function, sandbox, source)
    return None


def _log_once(sandbox: Sandbox, *args: object, **kwargs: object) -> None:
    """The first real call of the code says it, and later ones do not. Steps in the place of that code never would."""
    sandbox.recorder.has_steps &= bool(sandbox.recorder.owner)


def _use_variable(sandbox: Sandbox, source: Source, method: str, *args: object) -> object:
    """A context variable that the code sets is set in the sandbox only, and has to be reset before the layer ends."""
    values = sandbox.context_values.setdefault(source, [])
    if method == "set":
        values.append(args[0])
        return len(values) - 1
    if method == "reset":
        del values[args[0] :]  # type: ignore[arg-type]
        return None
    if values:
        return values[-1]
    variable: contextvars.ContextVar = source.value  # type: ignore[assignment]
    absent = f"{source.variable}.get({sandbox.checks.constant(MISSING)}) is {sandbox.checks.constant(MISSING)}"
    if args and sandbox.checks.require(absent, variable.get(MISSING) is MISSING):
        return args[0]
    return sandbox.admit(variable.get(), f"{source.variable}.get()", source.label)


def activation_from_table(sandbox: Sandbox, table: Source, name: object) -> object:
    """`ACT2FN[name]` builds a new module from the table's entry each time, so the entry is what is guarded."""
    checks, entries = sandbox.checks, table.value
    assert isinstance(entries, dict)
    checks.require_same(f"dict.get({table.variable}, {checks.constant(name)})", dict.get(entries, name))
    entry = dict.__getitem__(entries, name)
    kind = entry[0] if isinstance(entry, tuple) else entry
    if not (is_transformers(kind) or str(home(kind)).startswith("torch.")):
        raise Abort(f"it builds a {kind.__name__} in every call")
    return sandbox.admit_constant(entries[name])


def call(sandbox: Sandbox, source: Source, args: tuple, kwargs: dict) -> object:
    value, checks = source.value, sandbox.checks
    if value is _MODULE_CALL and (module := source_of(args[0])) is not None:
        return _call_module(sandbox, module, args[1:], kwargs)
    if is_among(value, QUERIES):
        checks.require_same(f"{source.variable}()", answer := value())  # type: ignore[operator]
        return answer
    if value is inspect.signature:
        return _signature(args[0])
    if isinstance(value, types.FunctionType):
        return _call_function(sandbox, source, value, args, kwargs)
    if type(value) is functools.partial:
        function, first, named = (sandbox.read(source, name) for name in ("func", "args", "keywords"))
        return function(*first, *args, **{**named, **kwargs})  # type: ignore[operator, misc, dict-item]
    if _is_cached_fact(value) and all(map(is_atom, (*args, *kwargs.values()))):
        answer = value(*args, **kwargs)  # type: ignore[operator]
        return sandbox.admit(answer, checks.constant(answer), source.label)
    member = class_member(type(value), "__call__")
    if isinstance(member, types.FunctionType):
        return bind(sandbox, source, type(value), "__call__", member)(*args, **kwargs)  # type: ignore[operator]
    if source.label.endswith("warn"):
        raise Abort("it issues a warning")
    raise Abort(f"it calls {source.label}, whose effects cannot be watched")


def _is_cached_fact(value: object) -> bool:
    """One of transformers' questions about what is installed, such as `is_torch_greater_or_equal`."""
    return hasattr(value, "cache_info") and str(getattr(value, "__module__", "")).startswith("transformers.utils")


def _signature(function: object) -> inspect.Signature:
    if type(function) is types.MethodType:
        return inspect.signature(types.MethodType(real(function.__func__), object()))  # type: ignore[arg-type]
    return inspect.signature(real(function))  # type: ignore[arg-type]


def _node_of(value: object) -> Node | None:
    return trace_of(value).node if issubclass(type(value), torch.Tensor) else None  # type: ignore[arg-type]


def _call_function(sandbox: Sandbox, source: Source, function: types.FunctionType, args: tuple, kwargs: dict) -> object:
    recorder = sandbox.recorder
    if (block := blocks.block_for(function)) is not None:
        return blocks.record(sandbox, source, block, args, kwargs)
    if fallback_of(function) is not None and chosen_package(function) is None:
        return _call_fallback(sandbox, source, function, args, kwargs)
    if is_quantised_forward(function) and len(args) == 2 and not kwargs:
        start, product = len(recorder.nodes), quantised.record(sandbox, function, *args)
        operands = [None, _node_of(args[1])]
        recorder.calls.append(Call(function, recorder.owner, operands, recorder.nodes[start:], _node_of(product)))
        return product
    if str(home(function)).startswith(("torch.cuda", "torch.distributed", "torch.random", "torch.utils.checkpoint")):
        raise Abort(f"it calls {source.label}, whose effects cannot be watched")
    if source.function is None:
        source.function = copy_function(sandbox, source, function)
    if not recorder.owner and has_handlers(source.function.__code__):
        recorder.has_steps = False
    start, arguments = len(recorder.nodes), [_node_of(value) for value in args]
    result = source.function(*args, **kwargs)
    recorder.calls.append(Call(function, recorder.owner, arguments, recorder.nodes[start:], _node_of(result)))
    if function.__name__ == "eager_attention_forward" and is_transformers(function):
        blocks.collapse(recorder, start, "attention", function, result, args, kwargs)
    return result


def _call_fallback(sandbox: Sandbox, source: Source, chooser: types.FunctionType, args: tuple, kwargs: dict) -> object:
    """As a chooser calls it, but with the documents' boundaries, which a dispatcher on the chooser reads."""
    fallback, checks = fallback_of(chooser), sandbox.checks
    assert fallback is not None
    checks.require_same(f"{source.variable}.__code__", chooser.__code__)
    cell = f"{source.variable}.__closure__[{chooser.__code__.co_freevars.index(IMPLEMENTATION)}].cell_contents"
    taken = inspect.signature(fallback).parameters
    boundaries = {name: kwargs[name] for name in BOUNDARIES if name not in taken and kwargs.get(name) is not None}
    sandbox.recorder.has_steps &= bool(sandbox.recorder.owner)
    function: Callable[..., object] = sandbox.admit(fallback, cell, source.label)  # type: ignore[assignment]
    result = function(*args, **{name: x for name, x in kwargs.items() if name in taken}, **boundaries)
    if boundaries and result is not None and blocks.block_for(fallback) is None:
        raise Abort(f"it gives documents' boundaries to {source.label}")
    return result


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


def require_unhooked(sandbox: Sandbox, source: Source) -> None:
    """Global hooks are guarded once for the whole layer."""
    checks, own = sandbox.checks, vars(source.value)
    state = checks.bind(f"{source.variable}.__dict__")
    is_hooked = checks.require(f"any({checks.constant(_torch.hooks_in)}({state}))", any(_torch.hooks_in(own)))
    if is_hooked and not checks.require(f"{checks.constant(_has_idle_hooks)}({state})", _has_idle_hooks(own)):
        raise Abort(f"{source.label} has a hook")
    if checks.require(f"'forward' in {state}", "forward" in own):
        raise Abort(f"{source.label} has a forward of its own, as accelerate's hooks give it")
    compiled = f"{_torch.COMPILED_CALL!r} in {state} and {state}[{_torch.COMPILED_CALL!r}]"
    if checks.require(compiled, bool(own.get(_torch.COMPILED_CALL))):
        raise Abort(f"{source.label} is compiled")


def _call_module(sandbox: Sandbox, source: Source, args: tuple, kwargs: dict) -> object:
    require_unhooked(sandbox, source)
    recorder = sandbox.recorder
    forward: Callable[..., object] = sandbox.read(source, "forward")  # type: ignore[assignment]
    if not source.path:  # it serves as a function, so its operations are its caller's
        return forward(*args, **kwargs)
    caller, recorder.owner = recorder.owner, source.path
    given = [(value, len(value)) for value in (*args, *kwargs.values()) if type(value) in (list, dict, set)]
    try:
        result = forward(*args, **kwargs)
    finally:
        recorder.owner = caller
    if caller:
        return result
    # A child may fill a list that the layer made, and a step would not pass the same list on.
    recorder.has_steps &= all(id(value) in recorder.passed for value, _ in given)
    recorder.has_steps &= class_member(type(source.value), "__call__") is _MODULE_CALL
    return recorder.add_call(source.path, result, args, kwargs)
