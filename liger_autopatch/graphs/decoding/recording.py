"""Reads from the recording of a layer's decoding step whether a graph can serve it, and what that graph reads."""

from __future__ import annotations

from collections.abc import Hashable

from torch import Tensor, UntypedStorage, nn

from liger_autopatch.core import _torch
from liger_autopatch.core.dispatch.patched import PATCHED, PatchedFunction
from liger_autopatch.core.runtime import Declined
from liger_autopatch.core.tracing import decoding_cache, quantised
from liger_autopatch.core.tracing.graph import Node
from liger_autopatch.core.tracing.recording import Recording
from liger_autopatch.core.trees import leaves_of
from liger_autopatch.layer.spec import is_active_dropout, reader_of
from liger_autopatch.layer.tokens import MixesTokens, Tokens, read_by_attention


def _origin(node: object) -> object:
    """The node's source, behind any `contiguous` calls and casts to the same dtype."""
    while isinstance(node, Node) and node.op in ("cast", "contiguous") and node.value.dtype == node.args[0].value.dtype:
        node = node.args[0]
    return node


def _require_plain_attention(recording: Recording, node: Node, keys: Tokens) -> None:
    _, q, k, v, _, *others = read_by_attention(node)
    if [keys.dims(x.value) for x in (q, k, v)] != [[], [2], [2]] or q.value.shape[2] != 1:
        raise Declined("its attention is not that of one token a row to its cached keys")
    if node.sized or any(isinstance(x, Node) and keys.dims(x.value) for x in leaves_of(others)):
        raise Declined("its attention takes more for each key than the key and its value")
    for item in recording.users(node):
        if item.args[1] == 1 and (recording.users(item) or item in leaves_of(recording.output)):
            raise Declined("it uses or returns its attention's weights")
    if node.target not in PATCHED:
        raise Declined(f"its attention is {node.target.__name__}, and only SDPA, flash and eager attention are served")


def _require_keys_apart(recording: Recording, cached: list[Node], attentions: list[Node]) -> None:
    """Shows that keys past the cache's end could change nothing, provided that attention leaves them out."""
    if len(cached) != 2 or cached[0].args[0].value.shape[-2] != 1 or not attentions:
        raise Declined("it does not cache one key and one value a row, and then attend to them")
    keys = Tokens(len(cached[0].value), cached[0].value.shape[-2])
    try:
        for node in recording.nodes:
            if node in attentions:
                _require_plain_attention(recording, node, keys)
            elif node.op not in ("input", "parameter", "state", decoding_cache.OP):
                keys.require_apart(node)
    except MixesTokens as reason:
        raise Declined(f"outside attention it reads the whole cache, where {reason}") from None
    if any(isinstance(x, Node) and keys.dims(x.value) for x in leaves_of(recording.output)):
        raise Declined("it returns its cached keys or values")


class DecodingSpec:
    """Raises Declined if no graph can serve layers with this recording. It holds no reference to `layer`."""

    def __init__(self, recording: Recording, layer: nn.Module, are_masks: list[bool]) -> None:
        """`are_masks` has an item for each tensor among the arguments, starting with the hidden states."""
        if recording.written is not None:
            raise Declined(f"it writes to {recording.written}")
        nodes = recording.nodes
        inputs, cached, attentions = (
            [x for x in nodes if x.op == op] for op in ("input", decoding_cache.OP, "attention")
        )
        masks = [node for node, is_mask in zip(inputs, are_masks, strict=True) if is_mask]
        others = [node for node in nodes if _origin(node) is node and node not in attentions]
        read = {_origin(x) for x in (*leaves_of(recording.output), *[x for node in others for x in node.inputs])}
        if not read.isdisjoint(masks):
            raise Declined("it reads its mask outside attention")
        self.attention: PatchedFunction | None = None
        self.mask: int | None = None  # the place of attention's mask among the arguments' tensors
        self.expands_keys = False  # It computes attention's keys from the cached ones, as latent attention does.
        if attentions or cached:
            _require_keys_apart(recording, cached, attentions)
            (*attended, mask), target = map(_origin, read_by_attention(attentions[0])[2:5]), attentions[0].target
            is_one_kind = all(x.target is target and _origin(read_by_attention(x)[4]) is mask for x in attentions)
            if not is_one_kind or (mask is not None and mask not in masks):
                raise Declined("it makes its attention's mask itself, or has two kinds of attention")
            self.attention, self.mask = PATCHED[target], inputs.index(mask) if isinstance(mask, Node) else None
            self.expands_keys = len(attentions) > 1 or attended != cached or not read.isdisjoint(cached)
        elif any(node.sized for node in nodes):
            raise Declined(decoding_cache.READS_LENGTH)
        self.may_drop = any(map(is_active_dropout, nodes))
        output, hidden = recording.output, inputs[0].value
        self.keeps_form = isinstance(output, Node) and (output.value.shape, output.value.dtype) == (
            hidden.shape, hidden.dtype,
        )  # fmt: skip
        self._weights = reader_of([node.target for node in nodes if node.op == "parameter"], layer)
        self._quantised = reader_of([node.target for node in nodes if node.op == quantised.OP], layer)
        self.refusal: str | None = None  # It is set once a capture has shown that these layers cannot be served.

    def _tensors(self, layer: nn.Module) -> list[Tensor]:
        return self._weights(layer) + [x for module in self._quantised(layer) for x in quantised.tensors_of(module)]

    def memory(self, layer: nn.Module) -> list[UntypedStorage]:
        with _torch.disable_torch_function():
            return list(map(Tensor.untyped_storage, self._tensors(layer)))

    def placement(self, layer: nn.Module) -> Hashable:
        """Where the layer's weights lie. A graph reads their values there at each replay."""
        tensors = self._tensors(layer)
        with _torch.disable_torch_function():
            return *map(Tensor.data_ptr, tensors), *map(Tensor.stride, tensors)
