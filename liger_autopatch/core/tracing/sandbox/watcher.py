"""The one door between sandboxed code and the world: what comes in is guarded, and is a copy, a proxy or a stand-in."""

from __future__ import annotations

import collections
import functools
import operator
import types
from collections.abc import Callable

import torch
from torch import Tensor, nn

from liger_autopatch.batch.mask import DeferredMask
from liger_autopatch.core import _torch
from liger_autopatch.core.runtime import PLAIN_TYPES
from liger_autopatch.core.tracing.graph import Path
from liger_autopatch.core.tracing.sizes import Abort
from . import calls
from .attributes import MISSING, bind, class_member, look_up
from .cache import admit_index
from .checks import Checks
from .functions import Globals
from .identity import IdentityTests
from .library import has_base, is_atom, is_harmless
from .proxies import Proxy, Source, StandIn, source_of
from .recorder import LayerRecorder, Trace
from .shapes import constant_shape

_kind_of = operator.attrgetter("dtype", "device", "layout")
_LONGEST_CONTAINER = 512
_ADDRESSES = range(1 << 32, 1 << 57, 8)  # where a Python object can be


class Sandbox:
    def __init__(self, checks: Checks, recorder: LayerRecorder) -> None:
        self.checks, self.recorder = checks, recorder
        self.context_values: dict[Source, list[object]] = {}  # what the code has set each context variable to
        self.identities: dict[int, object] = {}  # what `id` has answered
        self.identity_tests = IdentityTests()
        self.cache_key: int | str | None = None  # the argument that is a KV cache
        self._saw_address = False  # a number in an outside container that could be an object's id
        self._sources: dict[int, Source] = {}
        self._globals: dict[int, Globals] = {}
        self._cells: list[tuple[types.CellType, object, str]] = []
        self._copies: list[tuple[dict | list | set, list[object], str]] = []
        self._stand_ins: list[tuple[Tensor, int, str]] = []

    def admit(self, value: object, expression: str, label: str, path: Path | None = None) -> object:
        """Guard that `expression` gives a value like this one, and return what the code gets in its place."""
        checks = self.checks
        numbers = value if type(value) in (tuple, list, frozenset, set, dict) else ()
        self._saw_address |= any(type(x) is int and x in _ADDRESSES for x in numbers)  # type: ignore[attr-defined]
        if self.cache_key is not None and type(value) is int and path and path[-1] == "layer_idx":
            return admit_index(self, value, expression, path)
        if is_atom(value) or is_harmless(value):
            checks.require_same(expression, value)
            return value
        if type(value) in (tuple, torch.Size, frozenset) and all(map(is_atom, value)):  # type: ignore[call-overload]
            name = checks.constant(value)
            checks.require(f"(x := {expression}) is {name} or type(x) is type({name}) and x == {name}")
            return value
        if (known := self._sources.get(id(value))) is not None:
            checks.require(f"{expression} is {known.variable}")
            return known.stand_in
        is_unique = isinstance(value, (type, types.ModuleType, types.BuiltinFunctionType)) or (
            isinstance(value, types.FunctionType) and not value.__closure__
        )
        if is_unique or expression == f"c{id(value)}":
            checks.require_same(expression, value)
            variable = checks.constant(value)
        else:
            variable = checks.bind(expression)
            checks.require_same(f"type({variable})", type(value))
        source = Source(self, value, variable, label, path)
        if isinstance(value, types.MethodType):
            function = self.admit(value.__func__, f"{variable}.__func__", label)
            return types.MethodType(function, self.admit(value.__self__, f"{variable}.__self__", label))  # type: ignore[arg-type]
        if isinstance(value, Tensor):
            source.stand_in = self._admit_state(source, value)
        elif type(value) in (dict, collections.OrderedDict, list, tuple, set):
            source.stand_in = self.copy_container(source, functools.partial(self._admit_item, source))
        else:
            source.stand_in = Proxy(source)
        self._sources[id(value)] = source
        return source.stand_in

    def admit_constant(self, value: object) -> object:
        """For a class or function whose identity is guarded already."""
        if (known := self._sources.get(id(value))) is not None and known.variable == f"c{id(value)}":
            return known.stand_in
        return self.admit(value, self.checks.constant(value), getattr(value, "__name__", type(value).__name__))

    def method(self, function: object, instance: object) -> Callable[..., object]:
        return types.MethodType(self.admit_constant(function), instance)  # type: ignore[arg-type]

    def _admit_item(self, source: Source, key: object, item: object, expression: str) -> object:
        is_registry = source.label.endswith(("._modules", "._parameters", "._buffers"))
        if is_registry and source.path is not None:
            return self.admit(item, expression, f"{source.label.rpartition('.')[0]}.{key}", (*source.path, str(key)))
        return self.admit(item, expression, f"{source.label}[{key!r}]")

    def copy_container(self, source: Source, admit: Callable[[object, object, str], object]) -> object:
        """`admit` is given each item's key, the item, and its expression."""
        value, variable, checks = source.value, source.variable, self.checks
        assert isinstance(value, (dict, list, tuple, set))
        if len(value) > _LONGEST_CONTAINER or (isinstance(value, (dict, set)) and not all(map(_is_key, value))):
            raise Abort(f"it uses {source.label}, whose contents cannot be watched")
        if isinstance(value, set) or (isinstance(value, dict) and len(value) > 1):
            checks.require(f"[*{variable}] == {checks.constant(list(value))}")
        else:
            checks.require(f"len({variable}) == {len(value)}" if value else f"not {variable}")
        copy: dict | list | set
        if isinstance(value, dict):
            copy = {key: admit(key, item, f"{variable}[{checks.constant(key)}]") for key, item in value.items()}
        elif isinstance(value, set):
            copy = set(value)
        else:
            copy = [admit(index, item, f"{variable}[{index}]") for index, item in enumerate(value)]
            if isinstance(value, tuple):
                return tuple(copy)
        self._copies.append((copy, _contents(copy), source.label))
        return copy

    def _admit_state(self, source: Source, tensor: Tensor) -> Tensor:
        with _torch.disable_torch_function():
            self.require_plain(source, tensor)
            self.checks.require_size(f"{source.variable}.shape == {self.checks.constant(tensor.shape)}")
            if tensor.device != self.recorder.device:
                raise Abort(f"{source.label} is on {tensor.device}, and its input on {self.recorder.device}")
            zeros = torch.zeros((), dtype=tensor.dtype, device=tensor.device).expand(tensor.shape)
            node = self.recorder.add_node("parameter", source.path, zeros, (), {})
            step = self.recorder.add_step("parameter", source.path, zeros, (), {}) if source.path else None
            return self.make_stand_in(source, zeros, Trace(node, step, constant_shape(zeros.shape)))

    def require_plain(self, source: Source, tensor: Tensor) -> None:
        if type(tensor) not in PLAIN_TYPES and type(tensor) is not DeferredMask:
            raise Abort(f"{source.label} is a {type(tensor).__name__}, not a plain tensor")
        constant = self.checks.constant
        self.checks.require(f"{constant(_kind_of)}({source.variable}) == {constant(_kind_of(tensor))}")
        if tensor.layout is not torch.strided:
            raise Abort(f"{source.label} is not a dense tensor")
        if tensor.is_nested:  # otherwise a nested tensor fails the guard on its shape
            self.checks.require(f"{source.variable}.is_nested")
            raise Abort(f"{source.label} is not a dense tensor")

    def make_stand_in(self, source: Source, zeros: Tensor, trace: Trace) -> Tensor:
        stand_in, trace.alias_of = zeros.as_subclass(StandIn), source.label
        stand_in.__dict__["_source"] = source
        self.recorder.mark(stand_in, trace)
        self._stand_ins.append((stand_in, _torch.version_of(stand_in), source.label))
        return stand_in

    def globals_for(self, real: dict[str, object]) -> Globals:
        if id(real) not in self._globals:
            self._globals[id(real)] = Globals(self, real)
        return self._globals[id(real)]

    def make_cell(self, contents: object, name: str) -> types.CellType:
        self._cells.append((types.CellType(contents), contents, name))
        return self._cells[-1][0]

    def read(self, source: Source, name: str) -> object:
        if name not in source.attributes:
            source.attributes[name] = calls.special_attribute(self, source, name) or look_up(self, source, name)
        if source.attributes[name] is MISSING:
            raise AttributeError(f"{source.label} has no attribute {name}")
        return source.attributes[name]

    def call(self, source: Source, args: tuple, kwargs: dict) -> object:
        return calls.call(self, source, args, kwargs)

    def operate(self, source: Source, method: str, args: tuple) -> object:
        """An operator, such as `in` or `[]`, on a proxy."""
        kind = type(source.value)
        member = class_member(kind, method)
        if method == "__getitem__" and has_base(source.value, "ClassInstantier") and is_atom(args[0]):
            return calls.activation_from_table(self, source, args[0])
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

    def require_unwritten(self) -> None:
        """Writes that a proxy cannot stop went to copies, where they show."""
        written = [f"the global {name}" for scope in self._globals.values() for name in scope.written()]
        written += [name for cell, contents, name in self._cells if cell.cell_contents is not contents]
        written += [source.label for source, values in self.context_values.items() if values]
        for copy, before, label in self._copies:
            after = _contents(copy)
            if len(after) != len(before) or any(map(operator.is_not, after, before)):
                written.append(label)
        written += [label for tensor, version, label in self._stand_ins if _torch.version_of(tensor) != version]
        if self.identities and self._saw_address:
            raise Abort("it may look an object up by its id, which cannot be guarded")
        if written:
            raise Abort(f"it writes to {written[0]}")

    def guard_distinct(self) -> None:
        """`admit` guards that an object met twice stays one. Modules that were apart must also stay so."""
        modules = [source for source in self._sources.values() if isinstance(source.value, nn.Module)]
        keys = [x.variable if type(x.value).__hash__ is object.__hash__ else f"id({x.variable})" for x in modules]
        self.checks.require(f"len({{{', '.join(keys)}}}) == {len(modules)}")

    def release(self) -> None:
        """Free the stand-ins now: they are in reference cycles, and hold the user's tensors."""
        self.identity_tests.stop()
        for source in (*self._sources.values(), *(source_of(tensor) for tensor, _, _ in self._stand_ins)):
            if source is not None:
                source.value = source.stand_in = source.function = None
                source.attributes.clear()
        self.context_values.clear()
        for table in (self._sources, self._globals, self._cells, self._copies, self._stand_ins, self.recorder.passed):
            table.clear()


def _is_key(key: object) -> bool:
    return is_atom(key) or (type(key) is tuple and all(map(is_atom, key)))


def _contents(container: dict | list | set) -> list[object]:
    return [*container, *container.values()] if isinstance(container, dict) else list(container)
