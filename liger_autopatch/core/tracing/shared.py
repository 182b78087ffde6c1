"""Dicts among a layer's arguments in which it leaves tensors for later layers, as in sharing keys and values."""

from __future__ import annotations

import operator

from liger_autopatch.core.trees import leaves_of
from .graph import Node
from .recording import Abort
from .traces import node_of


def contents(container: dict | list | set) -> list[object]:
    return [*container, *container.values()] if isinstance(container, dict) else list(container)


def is_unchanged(container: dict | list | set, before: list[object]) -> bool:
    after = contents(container)
    return len(after) == len(before) and all(map(operator.is_, after, before))


class SharedDicts:
    def __init__(self) -> None:
        self.label: str | None = None  # names the dict in messages, once the layer has used it
        self.nodes: list[Node] = []  # the tensors that the layer stored or was given
        self._watched: list[tuple[dict, dict, str]] = []  # the sandbox's copy, its last known items, and its label

    def watch(self, copy: dict, label: str) -> None:
        self._watched.append((copy, dict(copy), label))

    def collect_writes(self) -> bool:
        """Notes the tensors stored since the last call, and returns whether there were any. Other writes abort."""
        count = len(self.nodes)
        for copy, known, label in self._watched:
            stored = [value for key, value in copy.items() if key not in known or known[key] is not value]
            nodes = [node_of(leaf) for value in stored for leaf in leaves_of(value) or [None]]
            if None in nodes or known.keys() - copy.keys():
                raise Abort(f"it writes to {label}")
            if nodes:
                self.label = label
                self.nodes += filter(None, nodes)
                known.update(copy)
        return len(self.nodes) > count

    def release(self) -> None:
        self._watched.clear()
