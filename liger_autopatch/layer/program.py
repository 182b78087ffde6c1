"""Runs a layer that has a plan. The dispatchers of its children cache their decisions.

In a pre-norm layer, the recorded steps replace `forward`, and each residual add is fused with the norm after it. The
plan shows that the script cannot reach these tensors, so they need no gradients of their own: an add, its norm and the
cast of the norm's output are one autograd node.
"""

from __future__ import annotations

import collections
import itertools
import weakref
from collections.abc import Callable
from typing import NamedTuple, cast

import torch
from torch import Tensor, nn

from liger_autopatch.batch.mask import DeferredMask
from liger_autopatch.core import recompute, runtime
from liger_autopatch.core.dispatch import exposure, modes
from liger_autopatch.core.dispatch.patched import PATCHED, PatchedFunction
from liger_autopatch.core.dispatch.plans import Replacement
from liger_autopatch.core.dispatch.scope import Args, Callee, CallPosition, Kwargs, LayerFacts, running
from liger_autopatch.core.selection import Kernels, selection
from liger_autopatch.core.tracing import graph
from liger_autopatch.core.tracing.graph import Node, Path
from liger_autopatch.core.tracing.modules import follow
from liger_autopatch.core.tracing.recording import Recording
from liger_autopatch.core.trees import leaves_of
from .head_norms import HeadNormsCall, find_head_norms
from .plan import LayerPlan
from .residual import Fused, StreamNorm, add_and_norm, is_plain_stream, is_transposed, last_add, norms_on_the_stream
from .uncopied_heads import copied_for_attention


def returns_what_it_reads(recording: Recording) -> bool:
    """Whether the caller gets a tensor, or a view of one, that the layer has gone on to compute with."""
    returned = [leaf for leaf in leaves_of(recording.output) if isinstance(leaf, Node)]
    for node in returned:
        returned += [source for source in node.inputs[:1] if node.op in graph.VIEWS and source not in returned]
    made = [node for node in returned if node.op != "input"]
    return any(source in made for node in recording.nodes if node not in returned for source in node.inputs)


def _is_launchable(args: Args, kwargs: Kwargs) -> bool:
    """Whether all that the layer reads is on one device that has kernels."""
    own = [x for module in args[0].modules() for x in (*module._parameters.values(), *module._buffers.values())]
    given = (*leaves_of((args, kwargs)), *own)
    data = [x for x in given if isinstance(x, Tensor) and x.is_floating_point() and type(x) is not DeferredMask]
    try:
        runtime.require_launchable(args[1], *data)
    except (runtime.Unsupported, runtime.KernelError):
        return False
    return True


def _stays_launchable(recording: Recording, device: torch.device) -> bool:
    """Whether all that the layer computes stays on this device, in the kernels' dtypes."""
    values = [node.value for node in recording.nodes if isinstance(node.value, Tensor)]
    targets = [leaf for node in recording.nodes for leaf in node.leaves() if isinstance(leaf, (torch.device, str))]
    is_moved = any(str(target).startswith(("cpu", "cuda")) and str(target) != str(device) for target in targets)
    is_moved |= any(node.op in ("cpu", "cuda") for node in recording.nodes)
    return not is_moved and all(x.dtype in runtime.DTYPES for x in values if x.is_floating_point() or x.is_complex())


def _positions(recording: Recording) -> dict[Path, CallPosition]:
    draws = [node.op in ("dropout", "attention") for node in recording.nodes]
    counts = list(itertools.accumulate(draws, initial=0))
    places = {node: place for place, node in enumerate(recording.nodes)}
    return {
        call.owner: CallPosition(call.arguments[1], counts[places[call.nodes[0]]], counts[places[call.nodes[-1]] + 1])
        for call in recording.calls  # A module's `forward` returns after its helpers, so its entry wins.
        if len(call.arguments) > 1 and call.nodes and call.nodes[0] in places and call.nodes[-1] in places
    }


class LayerProgram:
    """The fusions that one plan allows, in every layer that has it."""

    def __init__(self, patched: PatchedFunction, plan: LayerPlan, args: Args, is_pre_norm: bool) -> None:
        recording, self.plan, steps, layer = plan.recording, plan, plan.steps or [], args[0]
        self.stays_launchable = _stays_launchable(recording, args[1].device)
        hidden = next((step for step in steps if step.op == "input" and step.target == 1), None)
        self.steps = [step for step in steps if step.op != "input" or step is hidden]  # The caller holds the others.
        norms = norms_on_the_stream(steps, hidden, layer) if is_pre_norm else []
        self.norms_by_input = {norm.input: norm for norm in norms}
        # Other norms would pass a transposed stream's layout on to the code after them.
        layer_norms = {node.owner for node in recording.nodes if node.op == "layer_norm"}
        self.hidden = hidden
        self.last_add = last_add(steps, norms) if all((norm.name,) in layer_norms for norm in norms) else None
        self.health = patched.health("residual_norm")
        if norms:
            self.health.entry.formula = f"residual add with {', '.join(norm.name for norm in norms)}"
        self.head_norms = find_head_norms(recording, layer)
        # The script can edit a shared tensor before backward, just as the layer could.
        self.edits_in_place = recording.written is not None or any(node.is_in_place for node in recording.nodes)
        # What is called twice may be given other arguments the second time, and so decide otherwise.
        called = [(PATCHED[call.function], call.owner) for call in recording.calls if call.function in PATCHED]
        counts = collections.Counter((patched, owner if patched.is_method else None) for patched, owner in called)
        self.called_once = [callee for callee, count in counts.items() if count == 1]
        once = {path for _, path in self.called_once}
        self.positions = {path: position for path, position in _positions(recording).items() if path in once}
        self.copied_for_attention = copied_for_attention(recording) & once


class _Ready(NamedTuple):
    """A norm's result, waiting for the step that calls the norm."""

    fused: Fused
    is_same: Callable[[object], bool] | None  # a test of the norm's input, if the layer edits tensors in place

    def hand_over(self, known: dict[Node, object], call: Node) -> None:
        if self.is_same is None or self.is_same(self.fused.total):
            known[call] = self.fused.hand_over()


class PlannedLayer(Replacement):
    """One layer with its program, for as long as the selection and the layer's submodules stay the same."""

    opens_scope = True

    def __init__(self, program: LayerProgram, args: Args, kwargs: Kwargs) -> None:
        self.program, self.version, layer = program, selection.version, args[0]
        self.includes = ("residual_norm",) if program.norms_by_input else ()
        callees = [(patched, None if path is None else follow(layer, path)) for patched, path in program.called_once]
        self._gone: list[object] = []
        self._modules = [weakref.ref(module, self._gone.append) for _, module in callees if module is not None]
        keys: set[Callee] = {(patched, id(module)) for patched, module in callees if module is not layer}
        positions = {id(follow(layer, path)): position for path, position in program.positions.items()}
        is_launchable = program.stays_launchable and _is_launchable(args, kwargs)
        copied = {id(follow(layer, path)) for path in program.copied_for_attention}
        self.facts = LayerFacts(keys, {}, set(), positions, copied, is_launchable, program.edits_in_place)

    def is_current(self) -> bool:
        """Submodules are known by their ids, which pass to other objects once they are gone."""
        return self.version == selection.version and not self._gone

    def is_selected(self, kernels: Kernels) -> bool:
        return True

    def call(self, patched: PatchedFunction, args: Args, kwargs: Kwargs) -> object:
        program, scope = self.program, running.scope
        scope.layer = self.facts
        exposure.LAYER_ARGUMENTS.set((*args, *kwargs.values()))
        head_norms = None
        if program.head_norms is not None and "qk_norm_rope" in scope.kernels and "rope" in scope.kernels:
            head_norms = HeadNormsCall(program.head_norms, args[0], scope)
        if self.includes and "residual_norm" in scope.kernels and recompute.decide(self, is_plain_stream(*args[:2])):
            result = self._run_steps(args, kwargs)
        else:
            result = patched.stock(*args, **kwargs)
        if head_norms is not None:
            head_norms.require_done()
        return result

    def _run_steps(self, args: Args, kwargs: Kwargs) -> object:
        program = self.program
        run, norms = program.plan.start(args, kwargs), program.norms_by_input
        ready: dict[Node, _Ready] = {}
        # The kernels read whole rows. So a transposed stream is copied once, and gets stock's layout back at the end.
        x, restored = args[1], None
        if program.hidden and program.last_add and recompute.decide(is_transposed, is_transposed(x)):
            run.known[program.hidden], restored = x.contiguous(), program.last_add
        for step in program.steps:
            if step in ready:
                ready.pop(step).hand_over(run.known, step)
            elif step in norms:
                self._fuse(args[0], norms[step], run.known, ready)
            run.step(step)
            if step is restored:
                run.known[step] = torch.empty_like(x).copy_(cast(Tensor, run.known[step]))
        if program.hidden:
            run.known[program.hidden] = x  # A layer that also returns its input must not return our copy or alias.
        return run.result()

    def _fuse(self, layer: nn.Module, norm: StreamNorm, known: dict, ready: dict[Node, _Ready]) -> None:
        """Compute a norm's input, and the norm with it."""
        x, branch = (known[norm.input], None) if norm.terms is None else (known[norm.terms[0]], known[norm.terms[1]])
        fused = add_and_norm(self.program.health, layer._modules[norm.name], x, branch)
        if fused is not None:
            known[norm.input] = fused.total
            ready[norm.call] = _Ready(fused, modes.same_call(fused.total) if self.program.edits_in_place else None)
