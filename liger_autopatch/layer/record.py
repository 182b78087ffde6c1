"""Records one call of a layer in the sandbox."""

from __future__ import annotations

import types
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from torch import Tensor, nn

from liger_autopatch import reporting
from liger_autopatch.core import _torch
from liger_autopatch.core.tracing import decoding_cache
from liger_autopatch.core.tracing.calls import GuardingSandbox
from liger_autopatch.core.tracing.graph import VIEWS, Node
from liger_autopatch.core.tracing.guards import GuardFunction, Guards
from liger_autopatch.core.tracing.modules import weight_sizes
from liger_autopatch.core.tracing.recorder import Recorder
from liger_autopatch.core.tracing.recording import Abort, Recording
from liger_autopatch.core.tracing.sandbox import Sandbox
from liger_autopatch.core.tracing.session import Session, Stopped
from liger_autopatch.core.tracing.shared import SharedDicts
from liger_autopatch.core.tracing.traces import map_scalars, node_of
from liger_autopatch.core.tracing.wrappers import guard_wrapper
from liger_autopatch.core.trees import leaves_of
from .arguments import CROSS_STATES, ENCODER_STATES, LayerArguments, SizeGuess
from .steps import CompiledSteps

_BARE_MODULE = nn.Module()  # Only global hooks can reach it.


class LayerOutcome(NamedTuple):
    """While `check` holds, a call has this recording, or has none for this reason."""

    check: GuardFunction
    recording: Recording | None = None
    steps: CompiledSteps | None = None
    reason: str = ""
    guards: Guards | None = None  # It is set if there is a recording.


def record_layer(function: Callable[..., object], args: Sequence[object], kwargs: Mapping[str, object]) -> LayerOutcome:
    """`args[1]` is a tensor. If no guess at the sizes works, the first one's reason is reported."""
    hidden, session, failures = args[1], Session(), []
    assert isinstance(hidden, Tensor)
    if (own := decoding_cache.own_entry((*args, *kwargs.values()))) is not None:
        return _attempt(session, function, args, kwargs, SizeGuess(decoding=own))[0]
    stacked = [SizeGuess(first=1)] if hidden.ndim > 3 else []
    given = {**{name: args[at] for at, name in _names_of(function).items() if at < len(args)}, **kwargs}
    decoder = [SizeGuess(encoder_states=x) for x in (ENCODER_STATES, CROSS_STATES) if isinstance(given.get(x), Tensor)]
    for guess in (*decoder, SizeGuess(), SizeGuess(folds_batch=True), *stacked, SizeGuess(is_long=True)):
        outcome, may_be_guess = _attempt(session, function, args, kwargs, guess)
        if guess.encoder_states and outcome.recording is None:  # Its code may need the encoder's length as a number.
            continue
        if not may_be_guess:
            return outcome
        failures.append(outcome)
    return failures[0]._replace(check=lambda args, kwargs: all(x.check(args, kwargs) for x in failures))


def _names_of(function: Callable[..., object]) -> dict[int, str]:
    code = function.__code__ if isinstance(function, types.FunctionType) else None
    return dict(enumerate(code.co_varnames[: code.co_argcount])) if code else {}


def _attempt(
    session: Session, function: Callable[..., object], args: Sequence[object], kwargs: Mapping[str, object],
    guess: SizeGuess,
) -> tuple[LayerOutcome, bool]:  # fmt: skip
    """The outcome, and whether it is a failure that a wrong guess could have caused."""
    layer, hidden = args[:2]
    assert isinstance(layer, nn.Module) and isinstance(hidden, Tensor)
    widths = {size for dim, size in enumerate(hidden.shape) if dim - guess.first not in (0, 1)} | {hidden.shape[-1]}
    widths.update(hidden.shape if guess.decoding is not None else ())
    guards = Guards()
    sandbox = GuardingSandbox(guards, Recorder(guards, widths | weight_sizes(layer), hidden.device, None))
    found = session.run(sandbox, lambda: _record(session, sandbox, function, args, kwargs, guess))
    if not isinstance(found, Stopped):
        return LayerOutcome(guards.compile(), *found, guards=guards), False
    if found.detailed:
        reporting.debug(f"{type(layer).__name__} has no plan: {found.detailed}")
    may_depend_on_sizes = bool(found.detailed) or bool(sandbox.recorder.symbols.compared)
    return LayerOutcome(guards.compile(with_sizes=may_depend_on_sizes), reason=found.reason), bool(found.detailed)


def _record(
    session: Session, sandbox: Sandbox, function: Callable[..., object], args: Sequence, kwargs: Mapping[str, object],
    guess: SizeGuess,
) -> tuple[Recording, CompiledSteps | None]:  # fmt: skip
    guards, recorder = sandbox.guards, sandbox.recorder
    bare = f"{guards.constant(_torch.is_unhooked)}({guards.constant(_BARE_MODULE)})"
    if not guards.require(bare, _torch.is_unhooked(_BARE_MODULE)):
        raise Abort("a global hook is registered for all modules")
    session.modes.guard(guards)
    guards.require(f"len(args) == {len(args)} and [*kwargs] == {guards.constant(list(kwargs))}")
    sandbox.states = None if guess.decoding is None else guess.decoding.states
    sandbox.skips_wrapper = guard_wrapper
    arguments = LayerArguments(sandbox, args[1], guess)
    names = _names_of(function)
    given = [sandbox.admit(args[0], "args[0]", "self", ())]
    given += [arguments.admit(args[i], i, names.get(i, str(i))) for i in range(1, len(args))]
    named = {name: arguments.admit(value, name, name) for name, value in kwargs.items()}
    result = session.call(sandbox, function, given, named)
    arguments.finish()
    if guess.decoding is not None:
        decoding_cache.require_no_branch_on_length(sandbox)
    if sandbox.shared.collect_writes():  # Steps would skip a write by the layer's own forward.
        recorder.has_steps = False
    _require_only_attention_reads(sandbox.shared, recorder.nodes)
    if recorder.holds_given_container(result):  # A graph would return a copy of it.
        sandbox.shared.label = sandbox.shared.label or "a list or dict that it is given, or returns one"
    output = map_scalars(result, node_of)
    if not any(isinstance(leaf, Node) for leaf in leaves_of(output)):
        raise Abort("it returns neither a tensor nor a tuple of them")
    inputs = {node.target: node for node in recorder.nodes if node.op == "input" and isinstance(node.target, int)}
    recording = Recording(
        recorder.nodes, inputs, output, calls=recorder.calls, cache_key=sandbox.cache_key, store=recorder.store,
        written=sandbox.shared.label, encoder_length=arguments.encoder_length,
    )  # fmt: skip
    returned = recorder.as_steps(result)
    return recording, CompiledSteps(recorder.steps, returned) if recorder.has_steps else None


def _require_only_attention_reads(shared: SharedDicts, nodes: list[Node]) -> None:
    """The script can reach a shared tensor, but a fusion may skip or rebuild what a norm, rope or matmul reads."""
    aliases = list(shared.nodes)
    for alias in aliases:
        users = [node for node in nodes if alias in node.inputs]
        if any(node.op != "attention" and node.op not in VIEWS for node in users):
            raise Abort(f"it writes to {shared.label}, and more than attention reads those tensors")
        neighbours = [node for node in users if node.op in VIEWS] + (alias.inputs[:1] if alias.op in VIEWS else [])
        aliases += [node for node in neighbours if node not in aliases]
