"""Hands a graph the packed documents of flash attention, which stock reads on the CPU from a layer's arguments."""

from __future__ import annotations

from collections.abc import Sequence

from torch import Tensor

from liger_autopatch.batch import varlen
from liger_autopatch.core.tracing.graph import Node
from liger_autopatch.core.tracing.recording import Recording
from liger_autopatch.integrations import flash
from liger_autopatch.layer.tokens import is_flash, read_by_attention, rows_and_length


def packing_places(recording: Recording) -> list[int | None]:
    """Where the `PackingArguments` are among the layer's tensors. It is empty unless flash attention has no mask."""
    places = {node: at for at, node in enumerate(x for x in recording.nodes if x.op == "input")}
    for node in recording.nodes:
        if node.op == "attention" and is_flash(node) and read_by_attention(node)[4] is None:
            given = map(node.kwargs.get, flash.PACKING[:3])
            return [places.get(x) if isinstance(x, Node) else None for x in given]
    return []


class PackedCall:
    """The documents of one call. Their bounds become inputs of the graph, as a mask's ranges do."""

    def __init__(self, places: Sequence[int | None], given: Sequence[Tensor]) -> None:
        arguments = varlen.PackingArguments(*[None if at is None else given[at] for at in places])
        rows, length = rows_and_length(given[0].shape)
        self.source = arguments.source(rows)
        packing = varlen.packing_of(arguments, rows, length, given[0].device)
        self.bounds = () if packing is None else (packing.first, packing.end)

    def marked(self, original: Tensor, replacement: Tensor, inputs: Sequence[Tensor]) -> Tensor:
        """A graph's tensor for `original`. The graph's `inputs` end with the bounds."""
        if original is not self.source:
            return replacement
        return varlen.stand_in(replacement, varlen.Packing(inputs[-2], inputs[-1]) if self.bounds else None)
