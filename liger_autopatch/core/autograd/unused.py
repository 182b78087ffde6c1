"""Keeps gradient hooks from being called for parameters that the loss does not depend on.

One node of ours may do the work of several of stock's, such as the query, key and value projections. If the loss uses
only some of its outputs, stock would never reach the other parameters. Autograd does reach them here, with no gradient,
and would call their hooks all the same.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

from torch import Tensor
from torch.autograd.graph import Node

from liger_autopatch.core import _torch

Hook = Callable[[Tensor], Tensor | None]


class _OnlyWithGradient:
    def __init__(self, hook: Hook) -> None:
        self.hook, self.__name__ = hook, getattr(hook, "__name__", type(hook).__name__)

    def __call__(self, grad: Tensor | None) -> Tensor | None:
        return None if grad is None else self.hook(grad)


class _OnlyAfterGradient:
    """Wraps a post-accumulate hook. That gets the parameter, whose `grad` may be stale, so `is_due` must tell."""

    def __init__(self, hook: Hook) -> None:
        self.hook, self.is_due = hook, True

    def __call__(self, parameter: Tensor) -> Tensor | None:
        is_due, self.is_due = self.is_due, True
        return self.hook(parameter) if is_due else None


def _hide_from_leaf(node: Node, leaf: Tensor) -> None:
    hooks = _torch.gradient_hooks_of(leaf) or {}
    for key, hook in list(hooks.items()):
        # A multi-grad hook counts the parameters that autograd reaches, and passes None on for those with no gradient.
        if not isinstance(hook, _OnlyWithGradient) and getattr(hook, "__module__", None) != "torch.autograd.graph":
            hooks[key] = _OnlyWithGradient(hook)
    later = _torch.accumulation_hooks_of(leaf)
    if not later:
        return
    later.update({key: _OnlyAfterGradient(h) for key, h in later.items() if not isinstance(h, _OnlyAfterGradient)})

    def note(grads: tuple[Tensor | None, ...]) -> None:
        handle.remove()
        for hook in later.values():
            hook.is_due = grads[0] is not None

    handle = node.register_prehook(note)


def hide_from_hooks(node: Node, is_unused: Sequence[bool]) -> None:
    """`is_unused` has an entry for each of the node's inputs that requires a gradient."""
    edges = [edge for edge, _ in node.next_functions if edge is not None]
    pending = [edge for edge, unused in zip(edges, is_unused, strict=True) if unused]
    seen = set(pending)
    while pending:
        node = pending.pop()
        if isinstance(leaf := getattr(node, "variable", None), Tensor):
            _hide_from_leaf(node, leaf)
        new = {edge for edge, _ in node.next_functions if edge is not None} - seen
        seen |= new
        pending += new
