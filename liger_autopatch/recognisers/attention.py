"""A block whose projections read one input, and whose per-head norms feed a rotation: attention, in practice.

The block's own forward runs. When it calls the first projection, the others are computed too and offered when they are
called on that very tensor. Its per-head norms hand back unwritten tensors, which the rotation makes unnecessary.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from torch import Tensor, nn

from ..dispatch import modes
from ..dispatch.attempt import attempt
from ..dispatch.scope import Offers, running
from ..dispatch.symbol import Args, Plan, Recogniser, Symbol, symbol_of
from ..kernels import runtime
from ..tracing.graph import Node
from ..tracing.probe import Probe, Recording, output_width
from . import head_norms
from .linear import as_layer, count_adapters, linear_children, project
from .residual import is_norm


class AttentionPlan(Plan):
    def __init__(self, symbol: Symbol, groups: list[list[str]], rotated: tuple[Symbol, list[str]] | None) -> None:
        self.groups, self.rotated = groups, rotated
        self.shared_input, self.qk_norm_rope = symbol.entry("shared_input"), symbol.entry("qk_norm_rope")
        if rotated is not None:
            self.qk_norm_rope.formula = f"{' and '.join(rotated[1])}, then {rotated[0].name}"
        self.kernel = "shared_input" if groups else "qk_norm_rope"
        self.formula = "; ".join(map(", ".join, groups)) or str(self.qk_norm_rope.formula)

    def is_selected(self, kernels: frozenset[str]) -> bool:
        return True

    def _project_together(self, children: list[nn.Module], offers: Offers) -> Callable[[Args], Any]:
        made_in = modes.current()

        def kernel(*args: Any) -> Any:
            *modules, x = args
            runtime.require_launchable(x)
            layers: list[Any] = [as_layer(module, x) for module in modules]
            if None in layers:
                raise runtime.Declined("a projection is hooked, quantised, has dropout or is not a plain linear layer")
            outputs = project(x, layers)
            count_adapters(layers)
            return outputs

        def hand_over(unused: list[Tensor], is_same: Callable[[Any], bool]) -> Callable[[Args], Any]:
            return lambda args: unused.pop() if unused and len(args) == 2 and is_same(args[1]) else None

        def offer(args: Args) -> Tensor | None:
            x = args[1]
            if len(args) != 2 or not isinstance(x, Tensor) or x.is_inference() or modes.current() != made_in:
                return None
            outputs = attempt(self.shared_input, kernel, lambda *a: [m(a[-1]) for m in a[:-1]], (*children, x))
            if outputs is None:
                return None
            is_same = modes.same_call(x)
            for child, y in zip(children[1:], outputs[1:], strict=True):
                offers.make(symbol_of(child), child, hand_over([y], is_same))
            return outputs[0]

        return offer

    def call(self, symbol: Symbol, args: Args, kwargs: dict[str, Any]) -> Any:
        own, kernels = args[0]._modules, running.kernels
        with Offers() as offers:
            for group in self.groups if "shared_input" in kernels else ():
                children = [own[name] for name in group]
                offers.make(symbol_of(children[0]), children[0], self._project_together(children, offers))
            if self.rotated is None or "qk_norm_rope" not in kernels or "rope" not in kernels:
                return symbol.stock(*args, **kwargs)
            waiting = head_norms.Waiting(self.qk_norm_rope, self.rotated[0])
            waiting.make_offers([own[name] for name in self.rotated[1]], offers)
            result = symbol.stock(*args, **kwargs)
            waiting.settle()
            return result


def _groups(recording: Recording, block: nn.Module) -> list[list[str]]:
    readers: dict[Node, list[str]] = {}
    for node in recording.nodes:
        is_child = node.op == "call" and len(node.target) == 1 and len(list(node.leaves())) == 1
        if is_child and output_width(block._modules[node.target[0]]) is not None:
            readers.setdefault(node.inputs[0], []).append(node.target[0])
    groups = [list(dict.fromkeys(names)) for names in readers.values()]
    # A lone projection of the block's input still gains from not saving a norm's output.
    return [
        names for node, names in zip(readers, groups, strict=True) if len(names) > 1 or node is recording.inputs.get(1)
    ]


def _rotated_norms(recording: Recording, block: nn.Module) -> tuple[Symbol, list[str]] | None:
    for function in (node for node in recording.nodes if node.op == "function" and len(node.inputs) == 4):
        names = []
        for node in function.inputs[:2]:
            source = node.inputs[0] if node.op == "transpose" and len(recording.users(node.inputs[0])) == 1 else node
            if source.op == "call" and len(source.target) == 1 and is_norm(block._modules[source.target[0]]):
                names.append(source.target[0])
        if len(set(names)) == 2:
            return function.target, names
    return None


class AttentionRecogniser(Recogniser):
    kernels = ("shared_input", "qk_norm_rope")
    needs_gradients = True

    def claims(self, symbol: Symbol, module: Any) -> bool:
        return module is not None and len(linear_children(module)) >= 2

    def signature(self, args: Args, kwargs: dict[str, Any]) -> Any:
        return tuple(args[0]._modules), args[0].training, *[value is None for value in args]

    def recognise(self, symbol: Symbol, probe: Probe) -> Plan | None:
        recording = probe.record(same_rows=False, partial=True)
        groups, rotated = _groups(recording, probe.module), _rotated_norms(recording, probe.module)
        return AttentionPlan(symbol, groups, rotated) if groups or rotated else None
