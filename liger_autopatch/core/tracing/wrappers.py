"""Decides whether a call of a module may skip its wrapper, the `forward` that has been given to that one instance.

It may if the wrapper only passes the call on, as a device check does while the tensors are on that device. Each verdict
has guards, which are checked at every question, and modules that are wrapped alike share one.
"""

from __future__ import annotations

import functools
import weakref
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor, nn

from liger_autopatch.core import _torch, wrappers
from liger_autopatch.core.parallelism import ForOriginal
from liger_autopatch.core.trees import leaves_of
from liger_autopatch.core.wrappers import WrapperVerdict
from .passing import CallStructure, described, record_wrapper
from .proxies import GuardSource
from .sandbox import Sandbox

_MOST_RECORDINGS = 16  # A module whose wrapper keeps changing, as a counter does, is left alone after this many.
_MOST_SHARED = 64  # Each kind of call keeps this many verdicts for other modules to try.
_NO_KWARGS: dict[str, object] = {}


class CallCheck:
    """Asks of any module whether its wrapper passes on one kind of call."""

    def __init__(self, call: CallStructure) -> None:
        self.call = call
        self._shared: tuple[WrapperVerdict, ...] = ()

    def passes(self, module: nn.Module) -> bool:
        history, args = wrappers.histories.get(id(module)), (module,)
        verdict = history.latest.get(self) if history else None
        if verdict is not None and verdict.holds(args, _NO_KWARGS):
            return verdict.passes_on
        if type(wrapper := module.__dict__["forward"]) is OriginalsWrapper:
            return wrapper.passes(self.call)
        if module.__dict__.get("_is_replica"):  # DataParallel's replica has a wrapper that is bound to the original.
            return False
        history = wrappers.history_of(module)
        verdict = next((known for known in self._shared if known.holds(args, _NO_KWARGS)), None)
        if verdict is None:
            if self.call.device.type == "cuda" and torch.cuda.is_current_stream_capturing():
                return False
            verdict = self._new_verdict(module, history)
        history.latest[self] = verdict
        return verdict.passes_on

    def _new_verdict(self, module: nn.Module, history: wrappers.WrapperHistory) -> WrapperVerdict:
        if history.recordings < _MOST_RECORDINGS and not _torch.lacks(_torch.Feature.LAYERS):
            history.recordings += 1
            verdict = record_wrapper(module, self.call)
            if verdict.holds((module,), _NO_KWARGS):
                self._shared = (verdict, *self._shared)[:_MOST_SHARED]
                return verdict
        history.recordings, key = 0, id(module.__dict__["forward"])  # Only another wrapper is examined again.
        return WrapperVerdict(lambda args, _: id(vars(args[0]).get("forward")) == key, False)


_check_of = functools.lru_cache(maxsize=256)(CallCheck)


def check_for(args: Sequence[object], kwargs: Mapping[str, object]) -> CallCheck | None:
    """The check for a call with these arguments, or None unless its tensors are all on one device."""
    given, values = tuple(args), tuple(kwargs.values())
    leaves = [leaf for leaf in leaves_of((given, values)) if issubclass(type(leaf), Tensor)]
    if len(devices := {x.device for x in leaves}) != 1:
        return None
    return _check_of(CallStructure(devices.pop(), described(given), tuple(kwargs), described(values)))


def is_only_wrapped(module: nn.Module, args: Sequence[object]) -> bool:
    """Whether the module has no hook, and a wrapper that only passes this call on."""
    if not _torch.has_only_own_forward(module):
        return False
    check = check_for(args, _NO_KWARGS)
    return check is not None and check.passes(module)


def guard_wrapper(sandbox: Sandbox, source: GuardSource, args: tuple, kwargs: dict) -> bool:
    """Whether a layer's recording may skip a child's wrapper. Its plan then also holds for a child without one."""
    module, guards, check = source.value, sandbox.guards, check_for(args, kwargs)
    assert isinstance(module, nn.Module)
    condition = f"'forward' not in {guards.bind(f'{source.variable}.__dict__')}"
    if check is None:
        return guards.require(condition, False)
    with _torch.disable_torch_function():  # The wrapper's guards read real weights, which the recorder must not see.
        passes = check.passes(module)
    return guards.require(f"{condition} or {guards.constant(check.passes)}({source.variable})", passes)


class SkippedWrappers:
    """The wrappers that a proof has left out, each with the kind of call that it passes on."""

    def __init__(self) -> None:
        self._modules: dict[tuple[int, CallCheck], weakref.ref[nn.Module]] = {}

    def add(self, module: nn.Module, check: CallCheck) -> None:
        self._modules[id(module), check] = weakref.ref(module)

    def still_pass(self) -> bool:
        for (_, check), reference in self._modules.items():
            module = reference()
            if module is None or ("forward" in module.__dict__ and not check.passes(module)):
                return False
        return True


class OriginalsWrapper(ForOriginal):
    """The `forward` of a wrapped module's copy on another device. Questions about it are put to the original."""

    def __init__(self, original: nn.Module, copy: nn.Module, device: torch.device, skipped: SkippedWrappers) -> None:
        self.original, self._copy, self._device, self._skipped = original, weakref.ref(copy), device, skipped

    def __call__(self, *args: object, **kwargs: object) -> object:
        copy = self._copy()
        assert copy is not None
        return type(copy).forward(copy, *args, **kwargs)

    def passes(self, call: CallStructure) -> bool:
        check = _check_of(call._replace(device=self._device))
        if passes := check.passes(self.original):
            self._skipped.add(self.original, check)
        return passes
