"""`shared_input`: computes together the projections that read one input, such as attention's q, k and v.

The block's own forward runs. When it calls the first projection, the others are computed too, and each is overridden to
return its result if it is called on the same tensor. A wrong guess only wastes the work. Dropout masks cannot be drawn
on a guess, so adapters with dropout are computed together only where a layer plan shows the order of the calls.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Hashable, Sequence

from torch import Tensor, nn

from liger_autopatch.core.dispatch import modes
from liger_autopatch.core.dispatch.attempt import attempt
from liger_autopatch.core.dispatch.children import patched_forward
from liger_autopatch.core.dispatch.patched import PatchedFunction
from liger_autopatch.core.dispatch.plans import Pattern, Proceed, Wrapper
from liger_autopatch.core.dispatch.scope import Args, Kwargs, Scope, require_launchable, running
from liger_autopatch.core.runtime import Declined
from liger_autopatch.core.tracing.graph import Node
from liger_autopatch.core.tracing.modules import output_width
from liger_autopatch.core.tracing.probe import Probe, broadcast_rows
from liger_autopatch.core.tracing.recording import Recording
from liger_autopatch.integrations.peft import has_lora
from liger_autopatch.ops.linear.children import count_adapters, have_dropout, linear_children, project, require_linears
from liger_autopatch.ops.mlp.pattern import could_be_mlp, is_named_mlp
from .uncopied_heads import UncopiedHeads


def _are_called_in_turn(children: list[nn.Module]) -> bool:
    """Whether the children are certain to be called on one tensor, with no other random numbers drawn in between."""
    known = running.scope.layer.positions if running.scope.layer else {}
    turns = [known[id(child)] for child in children if id(child) in known]
    follow_on = all(a.input is b.input and a.draws_after == b.draws_before for a, b in itertools.pairwise(turns))
    return len(turns) == len(children) and follow_on


def _project_together(children: list[nn.Module], x: Tensor) -> Sequence[Tensor]:
    require_launchable(x)
    layers = require_linears(children, x)
    if len(layers) > 1 and have_dropout(layers) and not _are_called_in_turn(children):
        raise Declined("its adapters have dropout, and no layer plan shows the order of their masks")
    outputs = project(x, layers)
    count_adapters(layers)
    return outputs


def _project_apart(children: list[nn.Module], x: Tensor) -> list[Tensor]:
    return [child(x) for child in children]


def _hand_over(unused: list[Tensor], is_same: Callable[[object], bool], args: Args) -> Tensor | None:
    return unused.pop() if unused and len(args) == 2 and is_same(args[1]) else None


class SharedInputPlan(Wrapper):
    kernel = "shared_input"

    def __init__(self, groups: list[list[str]]) -> None:
        self.groups, self.formula = groups, "; ".join(map(", ".join, groups))

    def _answer_first(self, scope: Scope, made_in: Hashable, children: list[nn.Module], args: Args) -> Tensor | None:
        x = args[1]
        if len(args) != 2 or not isinstance(x, Tensor) or x.is_inference() or modes.current() != made_in:
            return None
        outputs = attempt(self.health, _project_together, _project_apart, (children, x))
        if outputs is None:
            return None
        if scope.layer and (copied := scope.layer.copied_for_attention):
            pairs = zip(children, outputs, strict=True)
            outputs = [y.as_subclass(UncopiedHeads) if id(child) in copied else y for child, y in pairs]
        is_same = modes.same_call(x)
        for child, y in zip(children[1:], outputs[1:], strict=True):
            scope.override(patched_forward(child), child, functools.partial(_hand_over, [y], is_same))
        return outputs[0]

    def call(self, proceed: Proceed, args: Args, kwargs: Kwargs) -> object:
        own, scope, made_in = args[0]._modules, running.scope, modes.current()
        for group in self.groups:
            children = [own[name] for name in group]
            answer = functools.partial(self._answer_first, scope, made_in, children)
            scope.override(patched_forward(children[0]), children[0], answer)
        return proceed(args, kwargs)


def _readers(recording: Recording, block: nn.Module) -> dict[Node, list[str]]:
    """The names of the linear children that are called on each tensor."""
    readers: dict[Node, list[str]] = {}
    for node in recording.nodes:
        is_child = node.op == "call" and len(node.target) == 1 and len(node.leaves()) == 1
        if is_child and output_width(block._modules[node.target[0]]) is not None:
            readers.setdefault(node.inputs[0], []).append(node.target[0])
    return {node: list(dict.fromkeys(names)) for node, names in readers.items()}


class SharedInputPattern(Pattern):
    kernels = ("shared_input",)
    replaces = False
    needs_gradients = True

    def claims(self, patched: PatchedFunction, module: nn.Module) -> bool:
        is_other = patched.site.is_model or has_lora(module) or is_named_mlp(patched)  # Other patterns serve these.
        return len(linear_children(module)) >= 2 and not is_other

    def signature(self, args: Args, kwargs: Kwargs) -> Hashable:
        return tuple(args[0]._modules), args[0].training, *[value is None for value in args]

    def recognise(self, patched: PatchedFunction, probe: Probe) -> SharedInputPlan | None:
        recording = probe.record(broadcast_rows, partial=True)
        # Attention's one packed projection of its input still gains, by not saving a norm's output.
        packed_input = None if could_be_mlp(patched, probe.module) else recording.inputs.get(1)
        groups = [
            names for x, names in _readers(recording, probe.module).items() if len(names) > 1 or x is packed_input
        ]
        return SharedInputPlan(groups) if groups else None
