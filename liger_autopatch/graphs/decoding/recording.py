"""Reads from the recording of a layer's decoding step whether a graph can serve it, and what that graph reads."""

from __future__ import annotations

from collections.abc import Hashable

from torch import Tensor, nn

from liger_autopatch.core import _torch
from liger_autopatch.core.dispatch.patched import PATCHED, PatchedFunction
from liger_autopatch.core.runtime import Declined
from liger_autopatch.core.tracing import decoding_cache, quantised
from liger_autopatch.core.tracing.graph import Node
from liger_autopatch.core.tracing.recording import Recording
from liger_autopatch.core.trees import leaves_of
from liger_autopatch.layer.spec import is_active_dropout, reader_of

_READS_CACHE = "more than its attention reads the cached keys and values, or the mask"


def _origin(node: object) -> object:
    """What the node is, but for steps that change nothing."""
    while isinstance(node, Node) and node.op in ("cast", "contiguous") and node.value.dtype == node.args[0].value.dtype:
        node = node.args[0]
    return node


class DecodingSpec:
    """Raises Declined if no graph can serve layers with this recording. It holds no reference to `layer`."""

    def __init__(self, recording: Recording, layer: nn.Module, are_masks: list[bool]) -> None:
        """`are_masks` has an item for each tensor among the arguments, starting with the hidden states."""
        if recording.written is not None:
            raise Declined(f"it writes to {recording.written}")
        nodes, returned = recording.nodes, leaves_of(recording.output)
        inputs = [node for node in nodes if node.op == "input"]
        cached = [node for node in nodes if node.op == decoding_cache.OP]
        growing = cached + [node for node, is_mask in zip(inputs, are_masks, strict=True) if is_mask]
        attentions = [node for node in nodes if node.op == "attention"]
        readers = [node for node in nodes if _origin(node) is node and node not in attentions]
        if any(_origin(x) in growing for x in (*returned, *[x for node in readers for x in node.inputs])):
            raise Declined(_READS_CACHE)
        self.attention: PatchedFunction | None = None
        self.mask: int | None = None  # the place of attention's mask among the arguments' tensors
        if attentions or cached:
            self._find_attention(recording, attentions, cached, growing)
            mask = _origin(attentions[0].args[4])
            self.mask = inputs.index(mask) if isinstance(mask, Node) else None
        self.may_drop = any(map(is_active_dropout, nodes))
        output, hidden = recording.output, inputs[0].value
        self.keeps_form = isinstance(output, Node) and (output.value.shape, output.value.dtype) == (
            hidden.shape, hidden.dtype,
        )  # fmt: skip
        self._weights = reader_of([node.target for node in nodes if node.op == "parameter"], layer)
        self._quantised = reader_of([node.target for node in nodes if node.op == quantised.OP], layer)
        self.refusal: str | None = None  # It is set once a capture has shown that these layers cannot be served.

    def _find_attention(
        self, recording: Recording, attentions: list[Node], cached: list[Node], growing: list[Node]
    ) -> None:
        if not attentions:
            raise Declined(_READS_CACHE)
        attention, given = attentions[0], [_origin(x) for x in attentions[0].args[2:5]]
        if len(attentions) > 1 or len(given) < 3 or given[:2] != cached:
            raise Declined("it does not attend exactly once, to the keys and values that it has just cached")
        if given[2] is not None and given[2] not in growing:
            raise Declined("it makes its attention's mask itself")
        if attention.args[1].value.shape[2] != 1 or cached[0].args[0].value.shape[2] != 1:
            raise Declined("its attention has more than one token a row")
        for item in recording.users(attention):
            if item.args[1] == 1 and (recording.users(item) or item in leaves_of(recording.output)):
                raise Declined("it uses or returns its attention's weights")
        if attention.target not in PATCHED:
            raise Declined(
                f"its attention is {attention.target.__name__}, and only SDPA and eager attention are served"
            )
        self.attention = PATCHED[attention.target]

    def placement(self, layer: nn.Module) -> Hashable:
        """Where the layer's weights lie. A graph reads their values there at each replay."""
        tensors = self._weights(layer) + [x for module in self._quantised(layer) for x in quantised.tensors_of(module)]
        with _torch.disable_torch_function():
            return *map(Tensor.data_ptr, tensors), *map(Tensor.stride, tensors)
