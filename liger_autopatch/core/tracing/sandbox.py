"""The boundary between recorded code and the rest of the program.

Every value that the code reads from outside gets a guard, and is replaced by a copy, a proxy or a stand-in. So the code
cannot change anything real, and the guards cover all that it saw. `calls.py` says what each use of a proxy does.
"""

from __future__ import annotations

import collections
import functools
import types
from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn

from liger_autopatch.batch.mask import DeferredMask
from liger_autopatch.core import _torch
from liger_autopatch.core.runtime import PLAIN_TYPES
from .graph import Path
from .guards import Guards
from .identity import IdentityTests
from .library import is_among, is_atom, is_harmless
from .proxies import GuardSource, Proxy, ProxyHandler, StandIn, source_of
from .recorder import Recorder
from .recording import Abort
from .shapes import constant_shape
from .shared import SharedDicts, contents, is_unchanged
from .sizes import Dim, Size
from .traces import Trace, mark

_LONGEST_CONTAINER = 512
_ADDRESSES = range(1 << 32, 1 << 57, 8)  # where a Python object can be


class Sandbox(ProxyHandler):
    def __init__(self, guards: Guards, recorder: Recorder) -> None:
        self.guards, self.recorder = guards, recorder
        self.context_values: dict[GuardSource, list[object]] = {}  # what the code has set each context variable to
        self.identities: dict[int, object] = {}  # what `id` has answered
        self.identity_tests = IdentityTests()
        self.cache_key: int | str | None = None  # the argument that is a KV cache
        self.states: Sequence[Tensor] | None = None  # In a decoding step, the code may edit these in place.
        # A layer's recording sets this. It says whether a child's call may skip its wrapper, and guards the answer.
        self.skips_wrapper: Callable[[Sandbox, GuardSource, tuple, dict], bool] | None = None
        self.shared = SharedDicts()
        self.globals: dict[int, dict[str, object]] = {}  # the code's view of each file's globals, by their id
        self._saw_address = False  # An outside container held a number that could be an object's id.
        self._sources: dict[int, GuardSource] = {}
        self._cells: list[tuple[types.CellType, object, str]] = []
        self._copies: list[tuple[dict | list | set, list[object], str]] = []
        self._stand_ins: list[tuple[Tensor, int, str]] = []

    def admit(self, value: object, expression: str, label: str, path: Path | None = None) -> object:
        """Guard that `expression` gives a value like this one, and return what the code gets in its place."""
        guards = self.guards
        numbers = value if type(value) in (tuple, list, frozenset, set, dict) else ()
        self._saw_address |= any(type(x) is int and x in _ADDRESSES for x in numbers)  # type: ignore[attr-defined]
        if self.cache_key is not None and type(value) is int and path and path[-1] == "layer_idx":
            return self._admit_index(value, expression, path)
        if is_atom(value) or is_harmless(value):
            guards.require_same(expression, value)
            return value
        if type(value) in (tuple, torch.Size, frozenset) and all(map(is_atom, value)):  # type: ignore[call-overload]
            name = guards.constant(value)
            guards.require(f"(x := {expression}) is {name} or type(x) is type({name}) and x == {name}")
            return value
        if (known := self._sources.get(id(value))) is not None:
            guards.require(f"{expression} is {known.variable}")
            return known.stand_in
        is_unique = isinstance(value, (type, types.ModuleType, types.BuiltinFunctionType)) or (
            isinstance(value, types.FunctionType) and not value.__closure__
        )
        if is_unique or expression == f"c{id(value)}":
            guards.require_same(expression, value)
            variable = guards.constant(value)
        else:
            variable = guards.bind(expression)
            guards.require_same(f"type({variable})", type(value))
        source = GuardSource(self, value, variable, label, path)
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

    def _admit_index(self, value: int, expression: str, path: Path) -> Size:
        """A layer's index is guarded by value only if the code looks at it, so that all layers can share a plan."""
        name, symbols = self.guards.bind(expression), self.recorder.symbols
        self.guards.require(f"type({name}) is int")
        symbols.real[name], self.recorder.has_index = value, True
        return Size(symbols, Dim(value, name), None, path)

    def admit_constant(self, value: object) -> object:
        """Admit a class or function whose identity is guarded already."""
        if (known := self._sources.get(id(value))) is not None and known.variable == f"c{id(value)}":
            return known.stand_in
        return self.admit(value, self.guards.constant(value), getattr(value, "__name__", type(value).__name__))

    def method(self, function: object, instance: object) -> Callable[..., object]:
        return types.MethodType(self.admit_constant(function), instance)  # type: ignore[arg-type]

    def _admit_item(self, source: GuardSource, key: object, item: object, expression: str) -> object:
        is_registry = source.label.endswith(("._modules", "._parameters", "._buffers"))
        if is_registry and source.path is not None:
            return self.admit(item, expression, f"{source.label.rpartition('.')[0]}.{key}", (*source.path, str(key)))
        return self.admit(item, expression, f"{source.label}[{key!r}]")

    def copy_container(
        self, source: GuardSource, admit: Callable[[object, object, str], object], is_shared: bool = False
    ) -> object:
        """`admit` is given each item's key, the item, and its expression. A shared dict may have tensors put in it."""
        value, variable, guards = source.value, source.variable, self.guards
        assert isinstance(value, (dict, list, tuple, set))
        if len(value) > _LONGEST_CONTAINER or (isinstance(value, (dict, set)) and not all(map(_is_key, value))):
            raise Abort(f"it uses {source.label}, whose contents cannot be watched")
        if isinstance(value, set) or (isinstance(value, dict) and len(value) > 1):
            guards.require(f"[*{variable}] == {guards.constant(list(value))}")
        else:
            guards.require(f"len({variable}) == {len(value)}" if value else f"not {variable}")
        copy: dict | list | set
        if isinstance(value, dict):
            copy = {key: admit(key, item, f"{variable}[{guards.constant(key)}]") for key, item in value.items()}
        elif isinstance(value, set):
            copy = set(value)
        else:
            copy = [admit(index, item, f"{variable}[{index}]") for index, item in enumerate(value)]
            if isinstance(value, tuple):
                return tuple(copy)
        if is_shared and isinstance(copy, dict):
            self.shared.watch(copy, source.label)
        else:
            self._copies.append((copy, contents(copy), source.label))
        return copy

    def _admit_state(self, source: GuardSource, tensor: Tensor) -> Tensor:
        with _torch.disable_torch_function():
            device = self.recorder.device
            if self.recorder.limits is None:
                self.require_plain(source, tensor)
            else:  # A pattern's plan checks the type and device of each tensor when it runs.
                self.guards.require_same(f"{source.variable}.dtype", tensor.dtype)
            self.guards.require_size(f"{source.variable}.shape == {self.guards.constant(tensor.shape)}")
            if self.recorder.limits is None and tensor.device != device:
                raise Abort(f"{source.label} is on {tensor.device}, and its input on {device}")
            if self.recorder.limits is not None and source.path is None:
                raise Abort(f"it uses {source.label}, a tensor that is neither an argument nor its own")
            if is_among(tensor, tuple(self.states or ())):
                state = torch.zeros_like(tensor)
                mark(
                    state,
                    Trace(self.recorder.add_node("state", None, state, (), {}), None, constant_shape(state.shape)),
                )
                return state
            zeros = torch.zeros((), dtype=tensor.dtype, device=device).expand(tensor.shape)
            node = self.recorder.add_node("parameter", source.path, zeros, (), {})
            step = self.recorder.add_step("parameter", source.path, zeros, (), {}) if source.path else None
            return self.make_stand_in(source, zeros, Trace(node, step, constant_shape(zeros.shape)))

    def require_plain(self, source: GuardSource, tensor: Tensor) -> None:
        if type(tensor) not in PLAIN_TYPES and type(tensor) is not DeferredMask:
            raise Abort(f"{source.label} is a {type(tensor).__name__}, not a plain tensor")
        for name, test in (("dtype", "is"), ("device", "=="), ("layout", "is")):
            self.guards.require(f"{source.variable}.{name} {test} {self.guards.constant(getattr(tensor, name))}")
        if tensor.layout is not torch.strided:
            raise Abort(f"{source.label} is not a dense tensor")
        if tensor.is_nested:  # A plain tensor needs no such guard, since a nested one has no shape to compare.
            self.guards.require(f"{source.variable}.is_nested")
            raise Abort(f"{source.label} is not a dense tensor")

    def make_stand_in(self, source: GuardSource, zeros: Tensor, trace: Trace) -> Tensor:
        stand_in, trace.alias_of = zeros.as_subclass(StandIn), source.label
        stand_in.__dict__["_source"] = source
        mark(stand_in, trace)
        self._stand_ins.append((stand_in, _torch.version_of(stand_in), source.label))
        return stand_in

    def make_cell(self, value: object, name: str) -> types.CellType:
        self._cells.append((types.CellType(value), value, name))
        return self._cells[-1][0]

    def require_unwritten(self) -> None:
        """Writes that a proxy cannot stop went to copies, where they show."""
        written = [f"the global {name}" for scope in self.globals.values() for name in scope if name[:2] != "__"]
        written += [name for cell, before, name in self._cells if cell.cell_contents is not before]
        written += [source.label for source, values in self.context_values.items() if values]
        written += [label for copy, before, label in self._copies if not is_unchanged(copy, before)]
        written += [label for tensor, version, label in self._stand_ins if _torch.version_of(tensor) != version]
        if self.identities and self._saw_address:
            raise Abort("it may look an object up by its id, which cannot be guarded")
        if written:
            raise Abort(f"it writes to {written[0]}")

    def guard_distinct(self) -> None:
        """`admit` guards that an object met twice stays one. Modules that were apart must also stay so."""
        modules = [source for source in self._sources.values() if isinstance(source.value, nn.Module)]
        keys = [x.variable if type(x.value).__hash__ is object.__hash__ else f"id({x.variable})" for x in modules]
        if len(modules) > 1:
            self.guards.require(f"len({{{', '.join(keys)}}}) == {len(modules)}")

    def release(self) -> None:
        """Free the stand-ins now: they are in reference cycles, and hold the user's tensors."""
        self.identity_tests.stop()
        for source in (*self._sources.values(), *(source_of(tensor) for tensor, _, _ in self._stand_ins)):
            if source is not None:
                source.value = source.stand_in = source.function = None
                source.attributes.clear()
                source.lazy.clear()
        self.context_values.clear()
        self.shared.release()
        for table in (self._sources, self.globals, self._cells, self._copies, self._stand_ins, self.recorder.passed):
            table.clear()


def _is_key(key: object) -> bool:
    return is_atom(key) or (type(key) is tuple and all(map(is_atom, key)))
