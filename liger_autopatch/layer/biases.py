"""Finds in a layer's recording the tensors that attention adds to its scores.

T5's first layer makes such a bias and returns it. Each later layer is given it, and returns it as it is.
"""

from __future__ import annotations

from collections.abc import Sequence

from liger_autopatch.core.tracing.graph import Node
from liger_autopatch.core.tracing.recording import Recording
from liger_autopatch.core.trees import leaves_of
from liger_autopatch.reporting import harmless

MAKES_BIAS = harmless("it makes the position bias for the later layers, and so runs in the batch's own shape")


def biases_of(attention: Node) -> list[Node]:
    """Its arguments, besides queries, keys, values and the mask, that can have a value for each query and key."""
    named = [x for name, x in attention.kwargs.items() if name.endswith("bias")]
    return [x for x in named if isinstance(x, Node) and x.value.ndim == 4 and x.value.is_floating_point()]


def is_only_a_bias(node: Node, nodes: Sequence[Node]) -> bool:
    """Whether attention reads it as a bias, and nothing reads it in any other way."""
    users = [user for user in nodes if node in user.inputs]
    return bool(users) and all(x.op == "attention" and x.inputs.count(node) == biases_of(x).count(node) for x in users)


def makes_bias(recording: Recording) -> bool:
    """Whether the layer computes a bias, and returns it."""
    returned = [x for x in leaves_of(recording.output) if isinstance(x, Node) and x.op != "input"]
    return any(x in returned for node in recording.nodes if node.op == "attention" for x in biases_of(node))
