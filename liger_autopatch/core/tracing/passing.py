"""Runs a module's wrapper in the sandbox, to show that it only passes a call on to the class's `forward`.

The wrapper gets opaque arguments, of which it can learn only their kind and a tensor's device, and an opaque result. So
what it does holds for every dtype, shape and value. It may not ask for the grad mode or autocast, or change them.
"""

from __future__ import annotations

import enum
import functools
import sys
from types import FrameType, FunctionType
from typing import NamedTuple, NoReturn

import torch
from torch import Tensor, nn

from liger_autopatch import reporting
from liger_autopatch.core import _torch
from liger_autopatch.core.wrappers import WrapperVerdict
from .bytecode import is_in_handled_block
from .calls import GuardingSandbox
from .functions import Globals, real
from .graph import Path
from .guards import Guards
from .library import home, is_among, is_atom
from .proxies import GuardSource, Opaque, ProxyHandler
from .recorder import Recorder
from .recording import Abort
from .session import Session, Stopped
from .sizes import Size

_MODES = (
    torch.is_grad_enabled, torch.is_autocast_enabled, torch.get_autocast_dtype, torch.autocast, torch.no_grad,
    torch.enable_grad, torch.set_grad_enabled,
)  # fmt: skip
_CURRENT_ACCELERATOR = getattr(getattr(torch, "accelerator", None), "current_accelerator", None)
_MEMOISED = type(functools.cache(len))
_INSPECTS = "it looks into an argument or the result"


class Slot(enum.Enum):
    """An argument whose value a wrapper is not shown."""

    TENSOR, INTEGER, FLOAT, OBJECT = range(4)


class CallStructure(NamedTuple):
    """The structure of a call's arguments, all of whose tensors are on `device`."""

    device: torch.device
    args: tuple
    names: tuple[str, ...]
    values: tuple  # the keyword arguments


_SLOTS = {int: Slot.INTEGER, Size: Slot.INTEGER, float: Slot.FLOAT}
_NUMBERS = {Slot.INTEGER: 0, Slot.FLOAT: 0.0}
_SHOWN = (type(None), bool, str, torch.dtype, torch.device)


def described(values: tuple) -> tuple:
    return tuple(map(_slot_of, values))


def _slot_of(value: object) -> object:
    if type(value) is tuple:
        return described(value)
    kind = type(value)
    return Slot.TENSOR if issubclass(kind, Tensor) else value if kind in _SHOWN else _SLOTS.get(kind, Slot.OBJECT)


class _AnyTensor(Tensor):
    """It answers `isinstance` for an opaque tensor."""


class _AnyObject:
    """It stands behind any other opaque object, whose class is not known."""

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        raise Abort(_INSPECTS)


class _OpaqueValues(ProxyHandler):
    def __init__(self, device: torch.device) -> None:
        self.device = device

    def make(self, slot: object) -> object:
        if type(slot) is tuple:
            return tuple(map(self.make, slot))
        if not isinstance(slot, Slot):
            return slot
        behind: object = _AnyTensor() if slot is Slot.TENSOR else _NUMBERS.get(slot, _AnyObject())
        source = GuardSource(self, behind, "", "an argument")
        source.stand_in = Opaque(source)
        return source.stand_in

    def read(self, source: GuardSource, name: str) -> object:
        """`__class__` is refused like the rest, since torch's C++ code would take the answer for a real tensor."""
        kind = type(source.value)
        if kind is _AnyTensor and name == "device":
            return self.device
        if kind is _AnyTensor and name == "to":
            return lambda device=None, *, non_blocking=False: self._moved(source, device)
        if kind in (int, float) and not hasattr(kind, name):
            raise AttributeError(name)
        raise Abort(_INSPECTS)

    def _moved(self, source: GuardSource, target: object) -> object:
        """A move to the tensor's own device returns the tensor itself."""
        if type(target) is int and self.device.type == "cuda":
            target = torch.device("cuda", target)
        if target is None or (type(target) in (str, torch.device) and str(target) == str(self.device)):
            return source.stand_in
        raise Abort("it moves or casts a tensor")

    def call(self, source: GuardSource, args: tuple, kwargs: dict) -> NoReturn:
        raise Abort(_INSPECTS)

    def operate(self, source: GuardSource, method: str, args: tuple) -> NoReturn:
        raise Abort(_INSPECTS)


class _Passed(NamedTuple):
    args: tuple
    kwargs: dict


class _WrapperSandbox(GuardingSandbox):
    """It notes each call of the class's `forward`, and answers it with `result`."""

    def __init__(self, device: torch.device, forward: object, result: object) -> None:
        guards = Guards()
        super().__init__(guards, Recorder(guards, set(), device, None))
        self.forward, self.result, self.passed = forward, result, list[_Passed]()

    def admit(self, value: object, expression: str, label: str, path: Path | None = None) -> object:
        if is_among(value, _MODES):
            raise Abort(f"it uses {label}")
        if is_among(value, (_AnyTensor, _AnyObject)):
            raise Abort(_INSPECTS)
        if value is torch.is_tensor:
            self.guards.require_same(expression, value)
            return lambda given: isinstance(real(given), Tensor)
        return super().admit(value, expression, label, path)

    def read(self, source: GuardSource, name: str) -> object:
        if name.endswith("_once"):  # A layer's recording may let a logger's method pass, since the child still runs.
            raise Abort(f"it logs ({source.label}.{name})")
        return super().read(source, name)

    def call(self, source: GuardSource, args: tuple, kwargs: dict) -> object:
        function = source.value
        if function is self.forward:
            return self._pass_on(source, args, kwargs)
        if _only_disables_the_compiler(function):
            self.guards.require_same(source.variable, function)
            return self.read(source, "__wrapped__")(*args, **kwargs)  # type: ignore[operator]
        if (function is _CURRENT_ACCELERATOR or _is_memoised(function)) and not kwargs and all(map(is_atom, args)):
            # Code that resolves a device asks these. The guard asks again, which has no further effect.
            assert callable(function)
            return self.admit(function(*args), f"{source.variable}(*{self.guards.constant(args)})", source.label)
        return super().call(source, args, kwargs)

    def _pass_on(self, source: GuardSource, args: tuple, kwargs: dict) -> object:
        self.guards.require_same(source.variable, self.forward)
        with _torch.disable_torch_function():
            self.require_unwritten()  # `forward` would see a change that is undone after it.
        frame: FrameType | None = sys._getframe()
        while frame is not None:
            if isinstance(frame.f_globals, Globals) and is_in_handled_block(frame.f_code, frame.f_lasti):
                raise Abort("it makes the call in a `with` or `try` block")
            frame = frame.f_back
        self.passed.append(_Passed(args, kwargs))
        return self.result


def _only_disables_the_compiler(function: object) -> bool:
    """Up to accelerate 1.15, a lazy `torch.compiler.disable` decorates the hooks. It has no effect on eager code."""
    if not isinstance(function, FunctionType) or home(function) != "accelerate.hooks":
        return False
    return function.__code__.co_freevars == ("fn", "wrapper") and "disable" in function.__code__.co_names


def _is_memoised(function: object) -> bool:
    return type(function) is _MEMOISED and function.cache_info().maxsize != 0


def _is_same(found: object, given: object) -> bool:
    """A tuple may be rebuilt, since it cannot change."""
    if type(given) is tuple:
        return type(found) is tuple and len(found) == len(given) and all(map(_is_same, found, given))
    return found is given


def _call_wrapper(module: nn.Module, args: tuple, kwargs: dict) -> object:
    return module.forward(*args, **kwargs)


def record_wrapper(module: nn.Module, call: CallStructure) -> WrapperVerdict:
    values, session, forward = _OpaqueValues(call.device), Session(), type(module).forward
    sandbox = _WrapperSandbox(call.device, forward, values.make(Slot.OBJECT))

    def work() -> None:
        sandbox.guards.require_same("type(args[0]).forward", forward)
        own = sandbox.admit(module, "args[0]", "self", ())
        args, named = tuple(map(values.make, call.args)), tuple(map(values.make, call.values))
        kwargs = dict(zip(call.names, named, strict=True))
        result = session.call(sandbox, _call_wrapper, (own, args, kwargs), {})
        if len(sandbox.passed) != 1 or result is not sandbox.result:
            raise Abort("it does not return the result of one call of the class's forward")
        passed = sandbox.passed[0]
        if not _is_same((passed.args, *passed.kwargs.values()), ((own, *args), *named)):
            raise Abort("it changes the arguments")
        if tuple(passed.kwargs) != call.names:
            raise Abort("it renames an argument")
        if any(node.op != "parameter" for node in sandbox.recorder.nodes):
            raise Abort("it computes something of its own")

    stopped = session.run(sandbox, work)
    if isinstance(stopped, Stopped):
        reporting.debug(f"the wrapper of a {type(module).__name__} must run: {stopped.detailed or stopped.reason}")
    return WrapperVerdict(sandbox.guards.compile(), stopped is None)
