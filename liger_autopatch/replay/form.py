"""What a plan says about replaying its layers: the tensors that go in and out, and where their tokens lie."""

from __future__ import annotations

from torch import Tensor, nn

from ..compat.attention import is_sdpa
from ..kernels.runtime import Declined
from ..layer.program import returns_what_it_reads
from ..tracing.graph import Node, Path, flatten
from ..tracing.probe import Recording
from ..tracing.sandbox.library import stock_of
from ..tracing.stand_in import follow
from ..unpadding.mixers import mixers_in
from . import filler

# Numbers that transformers hands to every layer for the loss and for flash attention. They change with each batch.
_PASSED_THROUGH = frozenset({"num_items_in_batch", "max_length_q", "max_length_k"})


class Form:
    """Raises Declined if no layer with this plan can be replayed. It holds no reference to `layer`."""

    def __init__(self, recording: Recording, layer: nn.Module) -> None:
        if returns_what_it_reads(recording):
            raise Declined("it returns a tensor that it has gone on to compute with")
        nodes = recording.nodes
        attentions = [node for node in nodes if node.op == "attention"]
        for function in (stock_of(node.target) for node in attentions):
            if not is_sdpa(function) and function.__name__ != "eager_attention_forward":
                raise Declined(f"its attention is {function.__name__}, which may wait for the GPU")
        self.weight_paths = _weight_paths(nodes, layer)
        self.has_mixers = any(True for _ in mixers_in(layer))
        # Eager attention is recorded as one node, whose formula is known only if the kernel takes it.
        self.has_eager_attention = not all(is_sdpa(stock_of(node.target)) for node in attentions)

        inputs = [node for node in nodes if node.op == "input"]
        outputs = [leaf for leaf in flatten(recording.output) if isinstance(leaf, Node)]
        if any(node.op in ("input", "parameter") for node in outputs):
            raise Declined("it returns one of its arguments or weights")
        read = {x for node in nodes if node.op != "attention" for x in node.inputs}
        read.update(x for node in attentions for x in flatten(filler.read_by_attention(node)) if isinstance(x, Node))
        self.is_read = [node in read for node in inputs]
        computes_with_sizes = any(x.sized and x.op not in filler.TAKE_SHAPES and x.op != "attention" for x in nodes)
        self.unread_numbers = frozenset() if computes_with_sizes else _PASSED_THROUGH

        masks = {mask for node in attentions if isinstance(mask := filler.read_by_attention(node)[4], Node)}
        self.is_mask = [node in masks for node in inputs]
        self.input_dims: list[list[int]] = [[] for _ in inputs]  # those that count tokens
        self.output_dims: list[int | None] = [None] * len(outputs)
        self.why_exact: str | None = None  # why its batches cannot be filled up to a common size
        try:
            tokens = filler.prove(recording, layer)
            for node in inputs:
                if node in read and node not in masks:
                    tokens.own_dim(node.value)
            self.output_dims = [tokens.own_dim(node.value) for node in outputs]
            self.input_dims = [tokens.dims(node.value) for node in inputs]
        except filler.Mixes as reason:
            self.why_exact = str(reason)

    def weights(self, layer: nn.Module) -> list[Tensor]:
        """The parameters, buffers and other tensors of its own that the layer reads."""
        return [follow(layer, path) for path in self.weight_paths]


def _weight_paths(nodes: list[Node], layer: nn.Module) -> list[Path]:
    paths = [node.target for node in nodes if node.op == "parameter"]
    try:
        if all(isinstance(follow(layer, path[:-1]), nn.Module) and follow(layer, path) is not None for path in paths):
            return paths
    except (TypeError, AttributeError, LookupError):
        pass
    raise Declined("it reads a tensor that is not an attribute of one of its modules")
