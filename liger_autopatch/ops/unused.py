"""Keeps gradient hooks from being called for parameters that the loss does not depend on.

One node of ours may do the work of several of stock's, such as the query, key and value projections. If the loss uses
only some of its outputs, stock would never reach the other parameters. Autograd does reach them here, with no gradient,
and would call their hooks with None.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

from torch import Tensor
from torch.autograd.graph import Node

from .. import _torch


class _OnlyWithGradient:
    def __init__(self, hook: Callable[[Tensor], Tensor | None]) -> None:
        self.hook, self.__name__ = hook, getattr(hook, "__name__", type(hook).__name__)

    def __call__(self, grad: Tensor | None) -> Tensor | None:
        return None if grad is None else self.hook(grad)


def hide_from_hooks(node: Node, is_unused: Sequence[bool]) -> None:
    """`is_unused` has an entry for each of the node's inputs that requires a gradient."""
    edges = [edge for edge, _ in node.next_functions if edge is not None]
    pending = [edge for edge, unused in zip(edges, is_unused, strict=True) if unused]
    seen = set(pending)
    while pending:
        node = pending.pop()
        leaf = getattr(node, "variable", None)
        hooks = (isinstance(leaf, Tensor) and _torch.gradient_hooks_of(leaf)) or {}
        for key, hook in list(hooks.items()):
            hooks[key] = hook if isinstance(hook, _OnlyWithGradient) else _OnlyWithGradient(hook)
        new = {edge for edge, _ in node.next_functions if edge is not None} - seen
        seen |= new
        pending += new
