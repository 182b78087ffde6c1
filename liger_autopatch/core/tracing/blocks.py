"""Library code that a layer's recording holds as one node: attention, experts, scans, convolutions, 4-bit layers.

These blocks are trusted to have no side effect, and are not run. All that their code names is guarded.
"""

from __future__ import annotations

import functools
import inspect
import operator
import types
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor, nn

from liger_autopatch.core import _torch
from liger_autopatch.core.runtime import matmul_dtype
from liger_autopatch.core.trees import leaves_of
from . import flash_loader, quantised
from .attributes import MISSING, class_member
from .bytecode import uses_of
from .children import require_unhooked
from .graph import Node
from .guards import Guards
from .library import has_base, home, is_atom, is_pythons, is_transformers, stock_of
from .proxies import GuardSource, source_of
from .recorder import Recorder
from .recording import Abort
from .sandbox import Sandbox
from .traces import node_of, trace_of

_BACKENDS = ("torch", "kernels", "flash_attn", "flash_attn_interface", "packaging", "typing_extensions")


class Block(NamedTuple):
    op: str
    result: Callable[[list, dict], object]  # It makes a result from the arguments, in order and by name.
    token_dim: int | None = None  # the causal dimension of a scan's first argument


def _attention(values: list, named: dict) -> object:
    query, value = values[1], values[3]  # [batch, heads, length, width]
    shape = (query.shape[0], query.shape[2], query.shape[1], value.shape[3])
    return query.new_zeros(shape, dtype=matmul_dtype(value)), None


def _flash_attention(find_dtype: Callable | None, values: list, named: dict) -> object:
    """Flash ignores autocast, except that it casts fp32 inputs, and it does that without autocast too."""
    module, query, value = source_of(values[0]), values[1], values[3]
    dtype = find_dtype(query, module.value) if find_dtype and module else None
    shape = (query.shape[0], query.shape[2], query.shape[1], value.shape[3])
    return query.new_zeros(shape, dtype=dtype or query.dtype), None


def _experts(values: list, named: dict) -> object:
    return torch.zeros_like(values[1])


def _delta_rule(values: list, named: dict) -> object:
    if named.get("output_final_state"):
        raise Abort("it asks a scan for its final state")
    return torch.zeros_like(values[2], dtype=values[0].dtype), None


def _chunk_scan(values: list, named: dict) -> object:
    if named.get("return_final_states"):
        raise Abort("it asks a scan for its final state")
    return torch.zeros_like(values[0], dtype=torch.promote_types(values[0].dtype, torch.float32))


def _selective_scan(values: list, named: dict) -> object:
    if named.get("return_last_state"):
        raise Abort("it asks a scan for its final state")
    dtype = matmul_dtype(values[0])
    for operand in (values[0], named["D"]) if named.get("D") is not None else ():
        dtype = torch.promote_types(dtype, operand.dtype)
    return torch.zeros_like(values[0], dtype=dtype)


def _convolution(values: list, named: dict) -> object:
    return values[0].new_zeros(values[0].shape)


_SCANS = {  # Each key is the end of a function's name.
    "_gated_delta_rule": Block("scan", _delta_rule, 1),
    "_delta_attention": Block("scan", _delta_rule, 1),
    "_chunk_scan": Block("scan", _chunk_scan, 1),
    "_selective_scan": Block("scan", _selective_scan, 2),
}


def block_for(function: types.FunctionType) -> Block | None:
    module, name = str(home(function)), stock_of(function).__code__.co_name
    if module.startswith("transformers.integrations.") and not name.startswith("flex") and "paged" not in name:
        if name == "flash_attention_forward":
            return Block("attention", functools.partial(_flash_attention, function.__globals__.get("get_target_dtype")))
        if name.endswith("_attention_forward"):
            return Block("attention", _attention)
        if name.endswith("_experts_forward"):
            return Block("experts", _experts)
    scans = [block for ending, block in _SCANS.items() if name.endswith(ending)]
    scans += [Block("scan", _convolution, 2)] * (name == "causal_conv1d_fn")
    return scans[0] if scans and module.startswith("transformers.models.") else None


def record(sandbox: Sandbox, source: GuardSource, block: Block, args: tuple, kwargs: dict) -> object:
    function = source.value
    assert isinstance(function, types.FunctionType)
    modules = [found for value in (*args, *kwargs.values()) if (found := source_of(value)) and not node_of(value)]
    names = guard_code(sandbox.guards, function, set())
    if function.__name__ == "flash_attention_forward":
        names.discard("layer_idx")  # It is only passed on. A guard on it would give each layer a plan of its own.
    for module in modules:
        _guard_attributes(sandbox, module, names)
    sandbox.recorder.has_steps &= bool(sandbox.recorder.owner)
    named = inspect.signature(stock_of(function), follow_wrapped=False).bind(*args, **kwargs).arguments
    with _torch.disable_torch_function():
        return sandbox.recorder.add(block.op, function, block.result(list(named.values()), named), args, kwargs)


def record_quantised(sandbox: Sandbox, function: types.FunctionType, module: object, x: Tensor) -> object:
    guards, recorder, source = sandbox.guards, sandbox.recorder, source_of(module)
    if source is None or not source.path:
        raise Abort("it calls a quantised layer that is not one of its own")
    settings = quantised.settings(source.value)
    guards.require_same(f"{guards.constant(function)}.__code__", function.__code__)
    guards.require(f"{guards.constant(quantised.settings)}({source.variable}) == {guards.constant(settings)}")
    if settings is None:
        raise Abort(f"{source.label} is quantised, and will change itself when it is called")
    bias, width = sandbox.read(source, "bias"), sandbox.read(source, "out_features")
    with _torch.disable_torch_function():
        return recorder.add(quantised.OP, source.path, x.new_zeros((*x.shape[:-1], width)), (x, bias), {})  # type: ignore[arg-type]


def guard_code(guards: Guards, function: types.FunctionType, seen: set[object]) -> set[str]:
    """Guard the globals that the function and its helpers name. Returns every name in their code."""
    function = stock_of(function)
    module = str(home(function))
    if function in seen or module.startswith("transformers.utils") or is_pythons(module):
        return set()
    if not is_transformers(function):
        if module.partition(".")[0] in _BACKENDS:
            return set()
        raise Abort(f"transformers' code is patched to call {function.__name__} of {module}, which cannot be watched")
    seen.add(function)
    guards.require_same(f"{guards.constant(function)}.__code__", function.__code__)
    if flash_loader.is_loader(function):
        flash_loader.guard_kernels(guards, function)
        return set()
    uses = uses_of(function.__code__)
    names = set(uses.names)
    for root, *path in uses.chains:
        if root not in function.__globals__:
            continue
        value, expression = function.__globals__[root], f"{guards.constant(function.__globals__)}[{root!r}]"
        guards.require_same(expression, value)
        for name in path:
            if not isinstance(value, types.ModuleType) or name not in vars(value):
                break
            guards.require_same(f"{guards.constant(vars(value))}[{name!r}]", value := vars(value)[name])
        if isinstance(value, types.FunctionType):
            names |= guard_code(guards, value, seen)
        elif callable(value) and not (isinstance(value, (type, types.BuiltinFunctionType)) or _is_trusted(value)):
            raise Abort(f"transformers' code is patched to call a {type(value).__name__}, which cannot be watched")
    return names


def _is_trusted(value: object) -> bool:
    owner = value.__wrapped__ if hasattr(value, "cache_info") and hasattr(value, "__wrapped__") else value
    return is_transformers(owner) or str(home(owner)).partition(".")[0] in (*_BACKENDS, "typing")


def _guard_attributes(sandbox: Sandbox, source: GuardSource, names: set[str]) -> None:
    """Guard each attribute of a module or configuration that code with these names could read."""
    value = source.value
    if not isinstance(value, nn.Module):
        if not has_base(value, "PretrainedConfig", "PreTrainedConfig"):
            raise Abort(f"it hands {source.label} to code that is not recorded")
        for name in sorted(names):
            if name in vars(value) or isinstance(class_member(type(value), name), property):
                sandbox.read(source, name)
        return
    state = sandbox.guards.bind(f"{source.variable}.__dict__")
    waiting, absent = sorted(names), set()
    for name in waiting:
        member = class_member(type(value), name)
        if name.startswith("__") or (member is not MISSING and member is class_member(nn.Module, name)):
            continue
        if not hasattr(value, name):
            absent.add(name)
            continue
        found = sandbox.read(source, name)
        if type(found) is types.MethodType:
            found = found.__func__
        inner = source_of(found)
        if is_atom(found) or inner is None or isinstance(inner.value, (Tensor, types.BuiltinFunctionType)):
            continue
        if isinstance(inner.value, types.FunctionType):
            waiting += sorted(guard_code(sandbox.guards, inner.value, set()) - set(waiting))
        elif isinstance(inner.value, nn.Module):
            require_unhooked(sandbox, inner)
            own = uses_of(stock_of(type(inner.value).forward).__code__).names  # type: ignore[arg-type]
            _guard_attributes(sandbox, inner, {"forward", *own})
        else:
            _guard_attributes(sandbox, inner, set(waiting))
    sandbox.guards.require(f"{sandbox.guards.constant(frozenset(absent))}.isdisjoint({state})")


def collapse(
    recorder: Recorder, start: int, op: str, function: object, result: object, args: tuple, kwargs: dict
) -> None:
    """Replace the operations recorded since `start` with one node."""
    inner, results = recorder.nodes[start:], [leaf for leaf in leaves_of(result) if node_of(leaf)]
    if type(result) is not tuple or any(trace_of(tensor).node not in inner for tensor in results):
        return
    recorder.nodes[start:] = [node for node in inner if node.op == "parameter"]
    with _torch.disable_torch_function():
        whole = recorder.add_node(op, function, result, args, kwargs)
    for index, item in enumerate(result):
        if node_of(item):
            trace = trace_of(item)
            trace.node = Node("item", operator.getitem, trace.node.value, (whole, index), owner=recorder.owner)
            recorder.nodes.append(trace.node)


class _Context:
    """Stands for the `ctx` of an autograd function."""

    def save_for_backward(self, *tensors: Tensor) -> None:
        pass


def apply_function(sandbox: Sandbox, source: GuardSource, *args: object) -> object:
    """Records an autograd function's forward. A layer trusts transformers' own backward, but a kernel would lose it."""
    if sandbox.recorder.limits is None:
        backward = source_of(sandbox.read(source, "backward"))
        if backward is None or not is_transformers(backward.value):
            raise Abort(f"{source.label} has a backward pass in Python, which cannot be watched")
    elif sandbox.recorder.modes is not None and sandbox.recorder.modes.grad:
        raise Abort("it has a backward pass of its own")
    sandbox.recorder.has_steps &= bool(sandbox.recorder.owner)
    return sandbox.read(source, "forward")(_Context(), *args)  # type: ignore[operator]
