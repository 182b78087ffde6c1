"""The state outside its module that probed code can reach: each piece is guarded, known to be fixed, or refused.

A helper is examined as it starts to run, so one that is only named costs no guard and causes no refusal.
"""

from __future__ import annotations

import builtins
import contextlib
import functools
import gc
import inspect
import operator
import sys
import threading
import types
from collections.abc import Collection, Iterator
from typing import Any

from torch import nn

from .bytecode import uses_of
from .graph import Mismatch
from .guards import Guards, attribute, is_unhooked
from .sizes import Abort
from .trusted import SETTINGS, home, in_library, is_constant, is_known_wrapper, is_pure, is_pythons, is_service

_STATEFUL = ("torch.distributed.distributed_c10d", "torch.cuda")  # They know the ranks and the current device.
_RELAYS = ("torch.", "contextlib", "kernels.")  # through which one function of a model calls another
_MISSING = object()
Holder = type | types.ModuleType | types.FunctionType  # whose attributes the code can read with no proxy in between


def _contents(container: Collection[object]) -> list[object]:
    return [*container, *container.values()] if isinstance(container, dict) else list(container)


def _differs(container: Collection[object], copy: Collection[object]) -> bool:
    if isinstance(container, set):
        return container != copy
    return len(container) != len(copy) or any(map(operator.is_not, _contents(container), _contents(copy)))


@contextlib.contextmanager
def collector_paused() -> Iterator[None]:
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


class Reads(Guards):
    """Guards, and the search of the code for what they must cover."""

    def __init__(self) -> None:
        super().__init__()
        self._functions: dict[types.CodeType, dict[types.FunctionType, None]] = {}  # that the code may call
        self._examined: set[object] = set()
        self._mentioned: dict[str, None] = {}
        self._holders: dict[str, tuple[Holder, str | None]] = {}  # each with the expression of its instance, if any
        self._containers: dict[int, tuple[Any, Collection[object], str]] = {}  # each with a copy and its name
        self._sets_attribute = self._holds_shared = False

    def add_code(self, function: object, owner: nn.Module | None = None, expression: str = "m") -> None:
        """Examine a function that is about to run, as a method of `owner` if there is one."""
        if owner is not None:
            self.add_module(owner, expression)
        while isinstance(function, types.FunctionType):
            if not (is_known_wrapper(function) or in_library(home(function))):
                self._examine(function.__code__, function.__globals__, function)
            function = getattr(function, "__wrapped__", None)

    def add_module(self, module: nn.Module, expression: str) -> None:
        """Guard the attributes of the module's class. Its stand-in only notes reads of the instance's own."""
        self._hold(f"type({expression})", type(module), expression)

    def add_callable(self, value: object, label: str) -> None:
        """A function or class that the code got from its module, whose identity is guarded already."""
        try:
            self._admit(self._name(value), value, label)
        except Mismatch as problem:
            raise Abort(str(problem)) from None

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        """Examine each function that starts to run in this thread."""
        previous = sys.getprofile()
        with collector_paused():  # a finalizer of other garbage would look like part of the probed code
            sys.setprofile(self._on_event)
            try:
                yield
            finally:
                sys.setprofile(previous if callable(previous) else None)

    def require_unchanged(self) -> None:
        """Undo what a probe did to an outside list, set or dict, under whatever name, and refuse the code for it."""
        changed = [entry for entry in self._containers.values() if _differs(*entry[:2])]
        for container, copy, _ in changed:
            container.clear()
            (container.extend if isinstance(container, list) else container.update)(copy)
        if changed:
            raise Mismatch(f"it has an effect besides its result: it changes {changed[0][2]}")

    def _on_event(self, frame: types.FrameType, event: str, argument: object) -> None:
        if event != "call":
            return
        code, caller, module = frame.f_code, frame.f_back, frame.f_globals.get("__name__")
        if module in _STATEFUL and code.co_name != "is_available" and caller and caller.f_code in self._examined:
            raise Abort(f"it calls torch's {code.co_name}, whose state cannot be watched")
        if in_library(module):
            return
        # Imports, and objects that lose their last reference, run code at any time.
        is_incidental = is_pythons(module) or code.co_name == "__del__"
        while caller is not None and str(caller.f_globals.get("__name__")).startswith(_RELAYS):
            caller = caller.f_back
        try:
            if code in self._functions:
                for function in list(self._functions[code]):
                    self.add_code(function)
            elif code not in self._examined and caller and caller.f_code in self._examined and not is_incidental:
                self._examine(code, frame.f_globals, None)
        except Mismatch as problem:
            raise Abort(str(problem)) from None  # which the code's own `except Exception` cannot swallow

    def _examine(self, code: types.CodeType, scope: dict[str, object], function: types.FunctionType | None) -> None:
        if (function or code) in self._examined:
            return
        uses = uses_of(code, code.co_freevars)
        self._examined.update((function or code, *uses.codes))
        if uses.sets_variable:
            raise Mismatch(f"{code.co_name} has an effect besides its result")
        for name in uses.imports:
            if not in_library(name):
                raise Mismatch(f"{code.co_name} imports {name}, whose state cannot be watched")
        if "is_inference_mode_enabled" in uses.names:
            raise Mismatch(f"{code.co_name} asks whether inference mode is on")
        cells = dict(zip(code.co_freevars, (function and function.__closure__) or (), strict=False))
        for root, *path in uses.chains:
            if root == "__class__":  # `super()`
                continue
            if root in cells:
                with contextlib.suppress(ValueError):  # an empty cell
                    self._follow(f"{self._name(cells[root])}.cell_contents", cells[root].cell_contents, root, path)
            elif root in code.co_freevars:
                raise Mismatch(f"{code.co_name} uses {root}, whose state cannot be watched")
            elif root in scope:
                self._follow(f"{self._name(scope)}[{root!r}]", scope[root], root, path)
            elif hasattr(builtins, root) and not isinstance(getattr(builtins, root), type):
                self._admit(f"{self._name(builtins)}.{root}", getattr(builtins, root), root)
        if function is not None:
            for default in (*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()):
                if isinstance(default, type) or not is_constant(default):
                    self._guard(self._name(default), default, f"a default argument of {code.co_name}")
        new = [name for name in uses.names if name not in self._mentioned]
        self._mentioned.update(dict.fromkeys(new))
        for source in list(self._holders):
            self._look_up(source, new)
        self._sets_attribute |= uses.sets_attribute
        self._holds_shared |= uses.sets_attribute and (("type",) in uses.chains or "__class__" in uses.names)
        self._require_no_shared_write()

    def _require_no_shared_write(self) -> None:
        """A write to a stand-in shows afterwards, but one to a class, a module or a function would go unseen."""
        if self._sets_attribute and self._holds_shared:
            raise Mismatch("it has an effect besides its result: it may set an attribute of a class or module")

    def _follow(self, source: str, value: object, label: str, path: list[str]) -> None:
        """One guard for a whole chain such as `ARGS.model.scale`."""
        is_fixed = False
        for name in path:
            if is_service(value):
                return
            if isinstance(value, (dict, list, tuple, set, frozenset, str, int, float)):
                break
            is_fixed = is_fixed or (isinstance(value, (types.ModuleType, type)) and in_library(home(value)))
            holder, source, label = value, attribute(source, name), f"{label}.{name}"
            found = getattr(holder, name, _MISSING) if is_fixed else inspect.getattr_static(holder, name, _MISSING)
            if found is _MISSING and is_fixed:
                return
            is_computed = found is _MISSING or inspect.isdatadescriptor(found) or isinstance(holder, threading.local)
            if not is_fixed and is_computed:
                raise Mismatch(f"it uses {label}, whose state cannot be watched")
            value = getattr(holder, name)
        is_foreign = is_fixed and isinstance(value, types.FunctionType) and not in_library(home(value))
        if is_foreign and str(home(holder)).startswith("torch"):
            raise Mismatch(f"{label} has been replaced")  # A kernel's reference would call it too, and so agree.
        self._guard(source, value, label)

    def _guard(self, source: str, value: object, label: str) -> None:
        self._admit(source, value, label)
        if isinstance(value, (dict, list, tuple, set, types.MethodType)) and not is_service(value):
            self.add(f"summarise({source})")
        elif not (isinstance(value, types.ModuleType) or is_service(value)):
            self.add(source)

    def _admit(self, source: str, value: object, label: str) -> None:
        """The allow-list: refuse a value unless a guard on it, with those added here, covers all that it can do."""
        if isinstance(value, (type, types.ModuleType)):
            if in_library(home(value)):
                return
            if not is_pythons(home(value)):
                return self._share(source, value)
        elif is_constant(value) or is_service(value):
            return
        elif isinstance(value, nn.Module):
            return self._admit_layer(value, label)
        elif isinstance(value, (dict, list, tuple, set, frozenset)):
            if id(value) not in self._containers:
                if isinstance(value, (dict, list, set)):
                    self._containers[id(value)] = value, value.copy(), label
                for item in _contents(value):
                    self._admit(self._name(item), item, label)
            return
        elif isinstance(value, functools.partial):
            return self._admit(source, (value.func, value.args, *value.keywords.values()), label)
        elif isinstance(value, types.MethodType):
            if isinstance(value.__self__, type) or is_service(value.__self__):
                return self._admit(source, (value.__self__, value.__func__), label)
        elif any(value is setting for setting in SETTINGS):
            return self.add(f"{self._name(value)}()")
        elif isinstance(value, types.FunctionType) and (in_library(home(value)) or not is_pythons(home(value))):
            self._functions.setdefault(value.__code__, {})[value] = None
            if not in_library(home(value)) and any(not name.startswith("__") for name in vars(value)):
                self._share(source, value)
            return self._admit(source, getattr(value, "__wrapped__", None), label)
        elif is_pure(value):
            return self._admit(source, inspect.getattr_static(value, "__wrapped__", None), label)
        raise Mismatch(f"it uses {label}, whose state cannot be watched")

    def _admit_layer(self, layer: nn.Module, label: str) -> None:
        """A module that serves as a function, such as `transformers.activations.gelu`."""
        forward, source = type(layer).forward, self._name(layer)
        if str(home(forward)).startswith("kernels."):  # that package turns a function into a layer that calls it
            return
        if layer._parameters or layer._buffers or layer._modules or not is_unhooked(layer):
            raise Mismatch(f"it uses {label}, whose state cannot be watched")
        self.add(f"is_unhooked({source})")
        self._admit(source, forward, label)
        self.add_module(layer, source)
        for name in sorted(vars(layer).keys() - vars(nn.Module()).keys() | {"training"}):
            self._guard(attribute(source, name), getattr(layer, name), f"{label}.{name}")

    def _share(self, source: str, holder: Holder) -> None:
        self._holds_shared |= not str(home(holder)).startswith("transformers.")  # as named in an `isinstance`
        self._require_no_shared_write()
        if not any(holder is held for held, _ in self._holders.values()):
            self._hold(source, holder, None)

    def _hold(self, source: str, holder: Holder, instance: str | None) -> None:
        if source not in self._holders:
            self._holders[source] = holder, instance
            self._look_up(source, list(self._mentioned))

    def _look_up(self, source: str, names: list[str]) -> None:
        """Guard each of the code's names that this class or module has, since the code could read any of them."""
        holder, instance = self._holders[source]
        layers = [vars(base) for base in getattr(holder, "__mro__", (holder,)) if not in_library(home(base))]
        for name in names:
            found = [layer[name] for layer in layers if name in layer]
            if not found or name.startswith("__"):
                continue
            for value in found:  # all of them, for `super()`
                code = value.fget if isinstance(value, property) else getattr(value, "__func__", value)
                if isinstance(code, types.FunctionType):
                    self._admit(source, code, name)
            if isinstance(found[0], (property, functools.cached_property)) or name == "forward":
                continue
            if instance is not None:
                self.add(f"{name!r} in {instance}.__dict__")
            self._guard(attribute(source, name), getattr(holder, name), f"{holder.__name__}.{name}")
