"""What a plan says about replaying its layers: the tensors that go in and out, and where their tokens lie."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from torch import nn

from liger_autopatch.core.dispatch.scope import Args, Kwargs
from liger_autopatch.core.runtime import Declined
from liger_autopatch.core.tracing import kv_cache, quantised
from liger_autopatch.core.tracing.graph import Node, Path
from liger_autopatch.core.tracing.library import stock_of
from liger_autopatch.core.tracing.modules import follow
from liger_autopatch.core.tracing.recording import Recording
from liger_autopatch.core.trees import leaves_of
from liger_autopatch.integrations.attention import is_sdpa
from liger_autopatch.layer.program import returns_what_it_reads
from . import bucket_padding

# Numbers that transformers hands to every layer for the loss and for flash attention. They change with each batch.
_PASSED_THROUGH = frozenset({"num_items_in_batch", "max_length_q", "max_length_k"})
_TABLES = ("__dict__", "_modules", "_parameters", "_buffers")


class Form:
    """Raises Declined if no layer with this plan can be replayed. It holds no reference to `layer`."""

    def __init__(self, recording: Recording, layer: nn.Module, lends_keys: bool = False) -> None:
        if returns_what_it_reads(recording):
            raise Declined("it returns a tensor that it has gone on to compute with")
        if recording.written is not None:
            raise Declined(f"it writes to {recording.written}")
        nodes = recording.nodes
        attentions = [node for node in nodes if node.op == "attention"]
        for function in (stock_of(node.target) for node in attentions):
            if not is_sdpa(function) and function.__name__ != "eager_attention_forward":
                raise Declined(f"its attention is {function.__name__}, which may wait for the GPU")
        # The parameters, buffers and other tensors of its own that the layer reads.
        self.weights = _reader([node.target for node in nodes if node.op == "parameter"], layer)
        self.quantised = _reader([node.target for node in nodes if node.op == quantised.OP], layer)
        self.cache_key, self.store = recording.cache_key, recording.store
        rates = [node.kwargs.get("dropout", len(node.args) > 5) for node in attentions]
        self.may_drop = any(rates) or any(map(_drops, nodes))
        # Eager attention is recorded as one node, whose formula is known only if the kernel takes it.
        self.has_eager_attention = not all(is_sdpa(stock_of(node.target)) for node in attentions)

        inputs = [node for node in nodes if node.op == "input"]
        outputs = [leaf for leaf in leaves_of(recording.output) if isinstance(leaf, Node)]
        if any(node.op in ("input", "parameter") for node in outputs):
            raise Declined("it returns one of its arguments or weights")
        self.results = len(outputs)  # after which come the keys and values for a KV cache
        outputs += self.store.values if self.store else ()
        self.lends_keys = lends_keys  # attention's keys and values come there instead, for `borrowed_keys`
        outputs += [x for node in attentions for x in bucket_padding.read_by_attention(node)[2:4] if lends_keys]
        read = {x for node in nodes if node.op != "attention" for x in node.inputs}
        read.update(
            x for node in attentions for x in leaves_of(bucket_padding.read_by_attention(node)) if isinstance(x, Node)
        )
        self.is_read = [node in read for node in inputs]
        if not self.is_read[0]:
            raise Declined("it does not read its hidden states")
        computes_with_sizes = any(
            x.sized and x.op not in bucket_padding.TAKE_SHAPES and x.op != "attention" for x in nodes
        )
        self.unread_numbers = frozenset() if computes_with_sizes else _PASSED_THROUGH

        masks = {mask for node in attentions if isinstance(mask := bucket_padding.read_by_attention(node)[4], Node)}
        self.is_mask = [node in masks for node in inputs]
        self.input_dims: list[list[int]] = [[] for _ in inputs]  # those that count tokens
        self.output_dims: list[int | None] = [None] * len(outputs)
        self.why_mixing: str | None = None  # how its tokens may meet, other than in attention and scans
        self.why_exact: str | None = None  # why its batches cannot be filled up to a common size
        try:
            tokens = bucket_padding.prove(recording, layer)
            for node in inputs:
                if node in read and node not in masks:
                    tokens.own_dim(node.value)
            self.output_dims = [tokens.own_dim(node.value) for node in outputs]
            self.input_dims = [tokens.dims(node.value) for node in inputs]
        except bucket_padding.Mixes as reason:
            self.why_mixing = self.why_exact = str(reason)
        else:
            if any(node.value.shape[:2] != (tokens.batch, tokens.length) for node in nodes if _drops(node)):
                self.why_exact = "its dropout is not on rows of tokens, so a mask drawn for the real ones would not fit"

    def cache_in(self, args: Args, kwargs: Kwargs) -> Any:
        assert self.cache_key is not None
        return kwargs[self.cache_key] if isinstance(self.cache_key, str) else args[self.cache_key]

    def with_blank_cache(
        self, args: Args, kwargs: Kwargs, answer: kv_cache.Answer | None = None
    ) -> tuple[Args, Kwargs]:
        if (key := self.cache_key) is None:
            return args, kwargs
        blank = kv_cache.blank(self.cache_in(args, kwargs), answer)
        if isinstance(key, str):
            return args, {**kwargs, key: blank}
        return (*args[:key], blank, *args[key + 1 :]), kwargs

    def cache_index(self, layer: nn.Module) -> int:
        assert self.store is not None
        return self.store.place if isinstance(self.store.place, int) else follow(layer, self.store.place)


def _drops(node: Node) -> bool:
    return node.op.startswith("dropout") and bool(node.argument(1, "p", 0.5) and node.argument(2, "training", True))


def _reader(paths: list[Path], layer: nn.Module) -> Callable[[nn.Module], list[Any]]:
    """One expression for all the paths. The plan's guards find each name in the same table of every layer."""

    def spell(path: Path) -> str:
        expression, owner = "layer", layer
        for name in path:
            table = next(x for x in _TABLES if isinstance(owner, nn.Module) and name in getattr(owner, x))
            expression, owner = f"{expression}.{table}[{name!r}]", getattr(owner, table)[name]
        return expression

    try:
        return eval(f"lambda layer: [{', '.join([spell(path) for path in paths])}]", {})
    except (TypeError, StopIteration):
        raise Declined("it reads a tensor that is not an attribute of one of its modules") from None
