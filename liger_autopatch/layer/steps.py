"""Runs a layer's own forward from its recording, one step at a time, calling its real children."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence

from liger_autopatch.core.tracing.graph import Node
from liger_autopatch.core.tracing.modules import follow
from liger_autopatch.core.tracing.traces import map_scalars

Known = dict[Node, object]
_WITHOUT_EFFECT = ("input", "parameter", "item", "size")


def nodes_in(value: object) -> list[Node]:
    """Unlike `Node.inputs`, this finds the nodes in slices and dicts."""
    found: list[Node] = []
    map_scalars(value, lambda leaf: found.append(leaf) if isinstance(leaf, Node) else None)
    return found


class CompiledSteps:
    """The steps in order, each compiled into a function that computes it and drops what is no longer needed."""

    def __init__(self, nodes: list[Node], output: object) -> None:
        needed = set(nodes_in(output))
        self.nodes: list[Node] = []
        self.last_uses: dict[Node, list[Node]] = {}  # the values that are dropped after each step
        for node in reversed(nodes):
            if node in needed or node.op not in _WITHOUT_EFFECT or (node.op, node.target) == ("input", 1):
                used = dict.fromkeys([node, *nodes_in((node.args, node.kwargs))])
                self.last_uses[node] = [value for value in used if value not in needed]
                needed.update(used)
                self.nodes.insert(0, node)
        self.output = output
        self.inputs = [node for node in self.nodes if node.op == "input"]
        self._scope: dict = {"follow": follow}
        self.functions = {node: self._compile(self._call(node)) for node in self.nodes if node.op != "input"}
        self.result = self._compile(self._spell(output))

    def _compile(self, expression: str) -> Callable[[Known, object], object]:
        return eval(f"lambda known, layer: {expression}", self._scope)

    def _name(self, value: object) -> str:
        self._scope[name := f"c{id(value)}"] = value
        return name

    def _spell(self, value: object) -> str:
        if isinstance(value, Node):
            return f"known[{self._name(value)}]"
        if isinstance(value, (tuple, list)):
            items = "".join(f"{self._spell(item)}, " for item in value)
            return f"[{items}]" if isinstance(value, list) else f"({items})"
        if isinstance(value, dict):
            return f"{{{', '.join(f'{self._name(key)}: {self._spell(item)}' for key, item in value.items())}}}"
        if isinstance(value, slice):
            return f"slice{self._spell((value.start, value.stop, value.step))}"
        return self._name(value)

    def _call(self, node: Node) -> str:
        if node.op == "parameter":
            return f"follow(layer, {node.target!r})"
        function = f"follow(layer, {node.target!r})" if node.op == "call" else self._name(node.target)
        named = [f"**{self._spell(node.kwargs)}"] if node.kwargs else []
        return f"{function}({', '.join([*map(self._spell, node.args), *named])})"


class StepRun:
    """One call of the layer. Pass every step to `step` in order, and then take `result`."""

    __slots__ = ("_layer", "_steps", "known")

    def __init__(self, steps: CompiledSteps, args: Sequence[object], kwargs: Mapping[str, object]) -> None:
        self._steps, self._layer = steps, args[0]
        self.known: Known = {
            node: kwargs[node.target] if type(node.target) is str else args[node.target] for node in steps.inputs
        }

    def step(self, node: Node) -> None:
        """Compute the step unless it is in `known` already, and drop the values that no later step uses."""
        known = self.known
        if node not in known:
            known[node] = self._steps.functions[node](known, self._layer)
        for value in self._steps.last_uses[node]:
            known.pop(value, None)

    def result(self) -> object:
        return self._steps.result(self.known, self._layer)
