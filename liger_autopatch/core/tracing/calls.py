"""What happens when sandboxed code calls a proxy, reads its attributes or applies an operator to it."""

from __future__ import annotations

import contextvars
import functools
import inspect
import logging
import os
import types
from collections.abc import Callable

import torch
from torch import nn

from . import blocks, children, decoding_cache, kv_cache
from .attributes import MISSING, bind, class_member, look_up
from .bytecode import has_handlers
from .fallbacks import BOUNDARIES, IMPLEMENTATION, chosen_package, fallback_of
from .functions import copy_function, real
from .library import QUERIES, has_base, home, is_among, is_atom, is_transformers
from .proxies import GuardSource, source_of
from .quantised import is_forward as is_quantised_forward
from .recording import Abort, FunctionCall
from .sandbox import Sandbox
from .traces import node_of

_QUIET_LEVELS = {"debug": logging.DEBUG, "info": logging.INFO}


class GuardingSandbox(Sandbox):
    """The sandbox, completed with the handling of its proxies."""

    def read(self, source: GuardSource, name: str) -> object:
        if name not in source.attributes:
            made = source.lazy[name]() if name in source.lazy else _special_attribute(self, source, name)
            source.attributes[name] = look_up(self, source, name) if made is None else made
        if source.attributes[name] is MISSING:
            raise AttributeError(f"{source.label} has no attribute {name}")
        return source.attributes[name]

    def call(self, source: GuardSource, args: tuple, kwargs: dict) -> object:
        return _call(self, source, args, kwargs)

    def operate(self, source: GuardSource, method: str, args: tuple) -> object:
        kind = type(source.value)
        member = class_member(kind, method)
        if method == "__getitem__" and has_base(source.value, "ClassInstantier") and is_atom(args[0]):
            return _activation_from_table(self, source, args[0])
        if method == "__getitem__" and kind is decoding_cache.OwnEntry:
            return decoding_cache.item(self, source, args[0])
        if method == "__bool__" and kv_cache.is_dynamic(source.value) and self.states is None:
            return kv_cache.truth(self, source)
        if isinstance(member, types.FunctionType):
            return bind(self, source, kind, method, member)(*args)  # type: ignore[operator]
        if method == "__bool__" and member is MISSING:
            return class_member(kind, "__len__") is MISSING or bool(self.operate(source, "__len__", ()))
        if method == "__eq__" and member is object.__eq__:
            return source.stand_in is args[0]
        if method == "__contains__" and isinstance(source.value, nn.Module):
            return any(item is args[0] for item in self.operate(source, "__iter__", ()))  # type: ignore[attr-defined]
        if method in ("__setitem__", "__delitem__"):
            raise Abort(f"it writes to {source.label}")
        raise Abort(f"it uses {source.label}, whose state cannot be watched")


def _special_attribute(sandbox: Sandbox, source: GuardSource, name: str) -> object:
    """The sandbox's own version of a method whose real code must not run, or None."""
    value = source.value
    if sandbox.states is not None and decoding_cache.own_entry([value]) is not None:
        if name in decoding_cache.LENGTH_METHODS:
            raise Abort(decoding_cache.READS_LENGTH)
        return functools.partial(decoding_cache.update, sandbox, source) if name == "update" else None
    if kv_cache.is_cache(value) and name != "__class__":
        return kv_cache.attribute(sandbox, source, name)
    if isinstance(value, logging.Logger):
        return _logger_method(sandbox, source, value, name)
    if value is os.environ and name == "get":
        return functools.partial(_read_environment, sandbox, source)
    if isinstance(value, contextvars.ContextVar) and name in ("get", "set", "reset"):
        return functools.partial(_use_variable, sandbox, source, name)
    if name == "apply" and isinstance(value, type) and issubclass(value, torch.autograd.Function):
        return functools.partial(blocks.apply_function, sandbox, source)
    return None


def _logger_method(sandbox: Sandbox, source: GuardSource, logger: logging.Logger, name: str) -> Callable[..., object]:
    """A debug or info message has no effect while its level is off, so a guard on the level is enough."""
    if name.endswith("_once"):
        return functools.partial(_log_once, sandbox, getattr(logger, name))

    def is_enabled(level: int) -> bool:
        return sandbox.guards.require(f"{source.variable}.isEnabledFor({int(level)})", logger.isEnabledFor(level))

    if name == "isEnabledFor":
        return is_enabled
    if name in _QUIET_LEVELS and not is_enabled(_QUIET_LEVELS[name]):
        stock = getattr(logging.Logger, name)
        is_stock = f"getattr({source.variable}.{name}, '__func__', None) is {sandbox.guards.constant(stock)}"
        if sandbox.guards.require(is_stock, getattr(getattr(logger, name), "__func__", None) is stock):
            return lambda *args, **kwargs: None
    raise Abort(f"it logs ({source.label}.{name})")


def _log_once(sandbox: Sandbox, log: Callable[..., None], *args: object, **kwargs: object) -> None:
    """A layer's child logs the message when it really runs. Code that steps or a kernel replace would never log it."""
    sandbox.recorder.has_steps &= bool(sandbox.recorder.owner)
    if sandbox.recorder.limits and all(map(is_atom, (*args, *kwargs.values()))):
        log(*args, **kwargs)


def _read_environment(sandbox: Sandbox, source: GuardSource, key: str, default: object = None) -> object:
    """Guards the one variable. Following `os.environ`'s own code would guard them all."""
    sandbox.guards.require_same(f"{source.variable}.get({key!r})", value := os.environ.get(key))
    return default if value is None else value


def _use_variable(sandbox: Sandbox, source: GuardSource, method: str, *args: object) -> object:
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
    absent = f"{source.variable}.get({sandbox.guards.constant(MISSING)}) is {sandbox.guards.constant(MISSING)}"
    if args and sandbox.guards.require(absent, variable.get(MISSING) is MISSING):
        return args[0]
    return sandbox.admit(variable.get(), f"{source.variable}.get()", source.label)


def _activation_from_table(sandbox: Sandbox, table: GuardSource, name: object) -> object:
    """`ACT2FN[name]` builds a new module from the table's entry each time, so the entry is what is guarded."""
    guards, entries = sandbox.guards, table.value
    assert isinstance(entries, dict)
    guards.require_same(f"dict.get({table.variable}, {guards.constant(name)})", dict.get(entries, name))
    entry = dict.__getitem__(entries, name)
    kind = entry[0] if isinstance(entry, tuple) else entry
    if not (is_transformers(kind) or str(home(kind)).startswith("torch.")):
        raise Abort(f"it builds a {kind.__name__} in every call")
    return sandbox.admit_constant(entries[name])


def _call(sandbox: Sandbox, source: GuardSource, args: tuple, kwargs: dict) -> object:
    value, guards = source.value, sandbox.guards
    if children.is_opaque(sandbox, source):
        return children.call_opaque(sandbox, source, args, kwargs)
    if value is children.MODULE_CALL and (module := source_of(args[0])) is not None:
        return children.call_module(sandbox, module, args[1:], kwargs)
    if is_among(value, QUERIES):
        guards.require_same(f"{source.variable}()", answer := value())  # type: ignore[operator]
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
        return sandbox.admit(answer, guards.constant(answer), source.label)
    member = class_member(type(value), "__call__")
    if isinstance(member, types.FunctionType):
        return bind(sandbox, source, type(value), "__call__", member)(*args, **kwargs)  # type: ignore[operator]
    if source.label.endswith("warn"):
        raise Abort("it issues a warning")
    raise Abort(f"it calls {source.label}, whose effects cannot be watched")


def _is_cached_fact(value: object) -> bool:
    """Whether it is one of transformers' checks of what is installed, such as `is_torch_greater_or_equal`."""
    return hasattr(value, "cache_info") and str(getattr(value, "__module__", "")).startswith("transformers.utils")


def _signature(function: object) -> inspect.Signature:
    if type(function) is types.MethodType:
        return inspect.signature(types.MethodType(real(function.__func__), object()))  # type: ignore[arg-type]
    return inspect.signature(real(function))  # type: ignore[arg-type]


def _call_function(
    sandbox: Sandbox, source: GuardSource, function: types.FunctionType, args: tuple, kwargs: dict
) -> object:
    recorder = sandbox.recorder
    block = blocks.block_for(function) if recorder.limits is None else None
    if block is not None and not (block.op == "scan" and sandbox.states is not None):  # One token needs no loop.
        return blocks.record(sandbox, source, block, args, kwargs)
    if fallback_of(function) is not None and chosen_package(function) is None:
        return _call_fallback(sandbox, source, function, args, kwargs)
    if recorder.limits is None and is_quantised_forward(function) and len(args) == 2 and not kwargs:
        start, y = len(recorder.nodes), blocks.record_quantised(sandbox, function, *args)
        operands = [None, node_of(args[1])]
        recorder.calls.append(FunctionCall(function, recorder.owner, operands, recorder.nodes[start:], node_of(y)))
        return y
    if str(home(function)).startswith(("torch.cuda", "torch.distributed", "torch.random", "torch.utils.checkpoint")):
        raise Abort(f"it calls {source.label}, whose effects cannot be watched")
    if source.function is None:
        source.function = copy_function(sandbox, source, function)
    if recorder.limits:
        return source.function(*args, **kwargs)
    if not recorder.owner and has_handlers(source.function.__code__):
        recorder.has_steps = False
    start, arguments = len(recorder.nodes), [node_of(value) for value in args]
    result = source.function(*args, **kwargs)
    recorder.calls.append(FunctionCall(function, recorder.owner, arguments, recorder.nodes[start:], node_of(result)))
    if function.__name__ == "eager_attention_forward" and is_transformers(function):
        blocks.collapse(recorder, start, "attention", function, result, args, kwargs)
    return result


def _call_fallback(
    sandbox: Sandbox, source: GuardSource, chooser: types.FunctionType, args: tuple, kwargs: dict
) -> object:
    """Calls the fallback as its chooser would, plus any document boundaries, which the patched chooser reads."""
    fallback, guards = fallback_of(chooser), sandbox.guards
    assert fallback is not None
    guards.require_same(f"{source.variable}.__code__", chooser.__code__)
    cell = f"{source.variable}.__closure__[{chooser.__code__.co_freevars.index(IMPLEMENTATION)}].cell_contents"
    taken = inspect.signature(fallback).parameters
    boundaries = {name: kwargs[name] for name in BOUNDARIES if name not in taken and kwargs.get(name) is not None}
    sandbox.recorder.has_steps &= bool(sandbox.recorder.owner)
    function: Callable[..., object] = sandbox.admit(fallback, cell, source.label)  # type: ignore[assignment]
    result = function(*args, **{name: x for name, x in kwargs.items() if name in taken}, **boundaries)
    if boundaries and result is not None and blocks.block_for(fallback) is None:
        raise Abort(f"it gives documents' boundaries to {source.label}")
    return result
