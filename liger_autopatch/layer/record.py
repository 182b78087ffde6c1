"""Records one call of a layer in the sandbox."""

from __future__ import annotations

import contextvars
import types
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from liger_autopatch import reporting
from liger_autopatch.core import _torch
from liger_autopatch.core.tracing.graph import Node
from liger_autopatch.core.tracing.probe import Recording, in_fresh_thread
from liger_autopatch.core.tracing.sandbox.checks import Check, Checks
from liger_autopatch.core.tracing.sandbox.recorder import LayerRecorder, map_scalars, trace_of
from liger_autopatch.core.tracing.sandbox.symbolic import UnknownSize
from liger_autopatch.core.tracing.sandbox.watcher import Sandbox
from liger_autopatch.core.tracing.sizes import Abort, aborts
from liger_autopatch.core.trees import leaves_of
from .arguments import Arguments, Layout
from .steps import Steps

_BARE_MODULE = nn.Module()  # only global hooks can reach it
_AUTOCAST_DEVICES = ("cpu", "cuda")


class Outcome(NamedTuple):
    """While `check` holds, a call has this recording, or has none for this reason."""

    check: Check
    recording: Recording | None = None
    steps: Steps | None = None
    reason: str = ""


class _Modes(NamedTuple):
    grad: bool
    autocast: tuple[torch.dtype | None, ...]

    @classmethod
    def current(cls) -> _Modes:
        dtypes = (torch.get_autocast_dtype(k) if torch.is_autocast_enabled(k) else None for k in _AUTOCAST_DEVICES)
        return cls(torch.is_grad_enabled(), tuple(dtypes))

    def guard(self, checks: Checks) -> None:
        checks.require(f"{checks.constant(torch.is_grad_enabled)}()", self.grad)
        checks.require_same(f"{checks.constant(torch.get_default_dtype)}()", torch.get_default_dtype())
        for kind, dtype in zip(_AUTOCAST_DEVICES, self.autocast, strict=True):
            if checks.require(f"{checks.constant(torch.is_autocast_enabled)}({kind!r})", dtype is not None):
                checks.require_same(f"{checks.constant(torch.get_autocast_dtype)}({kind!r})", dtype)

    def adopt(self) -> None:
        """For a thread that is thrown away. Leaving its outermost `torch.autocast` would clear the user's cache."""
        torch.set_grad_enabled(self.grad)
        torch.autocast_increment_nesting()
        torch.set_autocast_cache_enabled(False)
        for kind, dtype in zip(_AUTOCAST_DEVICES, self.autocast, strict=True):
            torch.set_autocast_enabled(kind, dtype is not None)
            if dtype is not None:
                torch.set_autocast_dtype(kind, dtype)


def record_layer(function: Callable[..., object], args: Sequence[object], kwargs: Mapping[str, object]) -> Outcome:
    """`args[1]` is a tensor. The first layout's reason is the one reported if none can be recorded."""
    hidden, modes = args[1], _Modes.current()
    assert isinstance(hidden, Tensor)
    layouts = [Layout(), Layout(folds_batch=True), *[Layout(first=1)] * (hidden.ndim > 3), Layout(is_long=True)]

    def attempt_all() -> Outcome:
        failures = []
        for layout in layouts:
            outcome, may_be_layout = _attempt(function, args, kwargs, modes, layout)
            if not may_be_layout:
                return outcome
            failures.append(outcome)
        return failures[0]._replace(check=lambda args, kwargs: all(x.check(args, kwargs) for x in failures))

    context = contextvars.copy_context()
    return in_fresh_thread(lambda: context.run(attempt_all))


def _attempt(
    function: Callable[..., object], args: Sequence[object], kwargs: Mapping[str, object], modes: _Modes, layout: Layout
) -> tuple[Outcome, bool]:
    """The outcome, and whether it is a failure that a wrong layout could have caused."""
    layer, hidden = args[:2]
    assert isinstance(layer, nn.Module) and isinstance(hidden, Tensor)
    checks = Checks()
    recorder = LayerRecorder(checks, _widths(layer, hidden, layout), hidden.device)
    sandbox = Sandbox(checks, recorder)
    # No exception may outlive this call. It would be in a cycle with these frames, which hold the real activations.
    swallowed: list[Abort] = []
    aborts.set(swallowed)
    try:
        recording, steps = _record(sandbox, function, args, kwargs, modes, layout)
    except torch.OutOfMemoryError:
        raise
    except Abort as refusal:
        reason = str(refusal)
        error = repr(refusal) if isinstance(refusal, UnknownSize) else refusal.__cause__ and repr(refusal.__cause__)
    except Exception as problem:
        reason, error = "it does not run on stand-ins for its tensors and settings", repr(problem)
    else:
        return Outcome(checks.compile(), recording, steps), False
    finally:
        swallowed.clear()
        sandbox.release()
    if error is not None:
        reporting.debug(f"{type(layer).__name__} has no plan: {reason} ({error})")
    may_depend_on_sizes = error is not None or bool(recorder.symbols.compared)
    return Outcome(checks.compile(with_sizes=may_depend_on_sizes), reason=reason), error is not None


def _record(
    sandbox: Sandbox, function: Callable[..., object], args: Sequence, kwargs: Mapping[str, object], modes: _Modes,
    layout: Layout,
) -> tuple[Recording, Steps | None]:  # fmt: skip
    checks, recorder = sandbox.checks, sandbox.recorder
    bare = f"{checks.constant(_torch.is_unhooked)}({checks.constant(_BARE_MODULE)})"
    if not checks.require(bare, _torch.is_unhooked(_BARE_MODULE)):
        raise Abort("a global hook is registered for all modules")
    modes.guard(checks)
    checks.require(f"len(args) == {len(args)} and [*kwargs] == {checks.constant(list(kwargs))}")
    arguments = Arguments(sandbox, args[1], layout)
    code = function.__code__ if isinstance(function, types.FunctionType) else None
    names = dict(enumerate(code.co_varnames[: code.co_argcount])) if code else {}
    given = [sandbox.admit(args[0], "args[0]", "self", ())]
    given += [arguments.admit(args[i], i, f"its argument {names.get(i, i)}") for i in range(1, len(args))]
    named = {name: arguments.admit(value, name, f"its argument {name}") for name, value in kwargs.items()}
    modes.adopt()
    with recorder:
        result = sandbox.admit_constant(function)(*given, **named)  # type: ignore[operator]
    if swallowed := aborts.get():
        raise swallowed[0]
    if _Modes.current() != modes:
        raise Abort("it leaves gradients or autocast switched on or off")
    sandbox.require_unwritten()
    sandbox.guard_distinct()
    arguments.finish()
    output = map_scalars(result, lambda leaf: trace_of(leaf).node if issubclass(type(leaf), Tensor) else None)
    if not any(isinstance(leaf, Node) for leaf in leaves_of(output)):
        raise Abort("it returns neither a tensor nor a tuple of them")
    inputs = {node.target: node for node in recorder.nodes if node.op == "input" and isinstance(node.target, int)}
    recording = Recording(
        recorder.nodes, inputs, output, True, True, False, recorder.calls, sandbox.cache_key, recorder.store
    )
    returned = recorder.as_steps(result)
    return recording, Steps(recorder.steps, returned) if recorder.has_steps else None


def _widths(layer: nn.Module, hidden: Tensor, layout: Layout) -> set[int]:
    """Constants that may turn up in shapes, and so must not be multiples of a stand-in's batch size or length."""
    widths = {size for dim, size in enumerate(hidden.shape) if dim - layout.first not in (0, 1)} | {hidden.shape[-1]}
    for module in layer.modules():
        for tensor in (*module._parameters.values(), *module._buffers.values()):
            widths.update(() if tensor is None else tensor.shape)
    return widths
