"""Runs a recording on real tensors, calling the module's real children."""

from __future__ import annotations

from collections.abc import Callable

from torch import Tensor

from liger_autopatch.core.tracing import graph
from liger_autopatch.core.tracing.bytecode import has_handlers
from liger_autopatch.core.tracing.graph import Mismatch, Node
from liger_autopatch.core.tracing.modules import follow
from liger_autopatch.core.tracing.recording import Recording
from liger_autopatch.core.trees import map_leaves
from liger_autopatch.core.zero_hooks import between_hooks
from . import selective
from .patched import PatchedFunction
from .scope import Args, Kwargs

_IN_ORDER = frozenset({"call", "hooks", "dropout", "parameter"})  # Under ZeRO-3, even reading a weight may gather it.


def require_rerunnable(patched: PatchedFunction, recording: Recording) -> None:
    """A recording holds operations and calls, but no context manager or exception handler around them."""
    if has_handlers(patched.stock.__code__) or recording.changes_autocast:
        raise Mismatch("part of it runs inside a `with` or `try` block")


class Rerun:
    def __init__(self, recording: Recording, args: Args) -> None:
        self.recording, self.module = recording, args[0]
        self.known: dict[Node, Tensor] = {node: args[position] for position, node in recording.inputs.items()}

    def _compute(self, node: Node, args: Args, kwargs: Kwargs) -> object:
        if node.op == "parameter":
            return follow(self.module, node.target)
        if node.op == "call":
            return selective.in_view(follow(self.module, node.target), *args, **kwargs)
        if node.op == "hooks":
            return between_hooks(follow(self.module, node.target), *args)
        if node.op == "dropout":
            return selective.in_view(node.target, *args, **kwargs)
        return node.target(*args, **kwargs)

    def value(self, node: Node) -> Tensor:
        return graph.evaluate(node, self.known, self._compute)

    def up_to(self, last: Node) -> Tensor:
        """The value of `last`, once every earlier step has run in stock's order."""
        for node in self.recording.nodes[: self.recording.nodes.index(last)]:
            if node.op in _IN_ORDER:
                self.value(node)
        return self.value(last)

    def finish(self, at: Node | None = None, then: Callable[[], None] | None = None) -> object:
        """Computes the result. Children and dropouts run in stock's order, and `then` runs at the place of `at`."""
        for node in self.recording.nodes:
            if node is at and then is not None:
                then()
            elif node.op in _IN_ORDER:
                self.value(node)
        return map_leaves(self.recording.output, lambda leaf: self.value(leaf) if type(leaf) is Node else leaf)
