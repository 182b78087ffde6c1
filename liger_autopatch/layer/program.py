"""A pre-norm layer that has a plan. Its recorded steps run in the place of its forward, each residual add fused with
the norm after it. Nothing is guessed.

The plan shows that no hook or side effect can hand the script a tensor from inside the layer. So gradients may take
short cuts here that speculation must not: past a sum to its two terms, and past a norm's output from its cast.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

from torch import Tensor, nn

from .. import recompute
from ..dispatch import modes
from ..dispatch.plans import Proceed, Replacement, Wrapper
from ..dispatch.scope import Args, Kwargs, running
from ..dispatch.symbol import Symbol
from ..tracing import graph
from ..tracing.graph import Node
from .plan import LayerPlan
from .residual import Fused, StreamNorm, add_and_norm, is_plain_stream, norms_on_the_stream

_VIEWS = graph.SELECTING | graph.ARRANGING | {"cast", "permute"}


def _returns_what_it_reads(plan: LayerPlan) -> bool:
    """Whether the caller gets a tensor, or a view of one, that the layer has gone on to compute with."""
    returned = [leaf for leaf in graph.flatten(plan.recording.output) if isinstance(leaf, Node)]
    for node in returned:
        returned += [source for source in node.inputs[:1] if node.op in _VIEWS and source not in returned]
    made = [node for node in returned if node.op != "input"]
    return any(source in made for node in plan.recording.nodes if node not in returned for source in node.inputs)


def _edits_in_place(plan: LayerPlan) -> bool:
    nodes = plan.recording.nodes
    return any(node.op.endswith("_") or node.op == "setitem" or node.kwargs.get("inplace") for node in nodes)


def _seal(args: Args, kwargs: Kwargs) -> None:
    """Tell the kernels inside that only the layer's arguments can be changed before backward."""
    given = [x for x in (*args, *kwargs.values()) if isinstance(x, Tensor)]
    running.scope.exposed = {x.untyped_storage().data_ptr() for x in given}


class SealedLayer(Wrapper):
    """A planned layer with no add to fuse. Its kernels are spared the copies that guard against later edits."""

    def is_selected(self, kernels: object) -> bool:
        return True

    def call(self, proceed: Proceed, args: Args, kwargs: Kwargs) -> object:
        _seal(args, kwargs)
        return proceed(args, kwargs)


class _Ready(NamedTuple):
    """A norm's result, waiting for the step that calls the norm."""

    fused: Fused
    shares_input: bool
    is_same: Callable[[object], bool] | None  # a test of the norm's input, if the layer edits tensors in place

    def hand_over(self, known: dict[Node, object], call: Node) -> None:
        if self.is_same is None or self.is_same(self.fused.total):
            known[call] = self.fused.hand_over(self.shares_input)


class LayerProgram(Replacement):
    kernel = "residual_norm"
    includes = ("residual_norm",)

    def __init__(self, plan: LayerPlan, steps: list[Node], norms: list[StreamNorm], is_sealed: bool) -> None:
        self.plan, self.steps, self.is_sealed = plan, steps, is_sealed
        self.formula = f"residual add with {', '.join(norm.name for norm in norms)}"
        self.by_input = {norm.input: norm for norm in norms}

    def call(self, symbol: Symbol, args: Args, kwargs: Kwargs) -> object:
        if self.is_sealed:
            _seal(args, kwargs)
        if not recompute.decide(self, is_plain_stream(args[1])):
            return symbol.stock(*args, **kwargs)
        run, ready = self.plan.start(args, kwargs), dict[Node, _Ready]()
        for step in self.steps:
            if step in ready:
                ready.pop(step).hand_over(run.known, step)
            elif step in self.by_input:
                self._fuse(args[0], self.by_input[step], run.known, ready)
            run.step(step)
        return run.result()

    def _fuse(self, layer: nn.Module, norm: StreamNorm, known: dict, ready: dict[Node, _Ready]) -> None:
        """Compute a norm's input, and the norm with it."""
        shares = "shared_input" in running.scope.kernels
        x, branch = (known[norm.input], None) if norm.terms is None else (known[term] for term in norm.terms)
        fused = add_and_norm(self.health, layer._modules[norm.name], x, branch, casts=shares)
        if fused is not None:
            known[norm.input] = fused.total
            ready[norm.call] = _Ready(fused, shares, None if self.is_sealed else modes.same_call(fused.total))


def use_plan(plan: LayerPlan, layer: nn.Module, is_pre_norm: bool) -> LayerProgram | SealedLayer | None:
    """How to run the calls that have this plan. None leaves them to speculation."""
    if _returns_what_it_reads(plan):
        return None
    steps, is_sealed = plan.steps or [], not _edits_in_place(plan)
    hidden = next((step for step in steps if step.op == "input" and step.target == 1), None)
    norms = norms_on_the_stream(steps, hidden, layer) if is_pre_norm else []
    if norms:
        return LayerProgram(plan, steps, norms, is_sealed)
    return SealedLayer() if is_sealed else None
