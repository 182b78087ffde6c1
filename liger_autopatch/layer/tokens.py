"""Proves from a layer's recording that padding at the end of each row changes nothing for the real tokens.

The recording's length is a prime, which reveals the token dimension in every shape. Each operation must treat each
token by itself, except for attention, whose mask hides the padding, and scans, which read no later token.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from torch import Tensor, nn

from liger_autopatch.core.tracing.blocks import block_for
from liger_autopatch.core.tracing.graph import Node
from liger_autopatch.core.tracing.library import stock_of
from liger_autopatch.core.tracing.modules import follow
from liger_autopatch.core.tracing.recording import Recording
from liger_autopatch.core.trees import leaves_of, tensors_in
from liger_autopatch.integrations import flash
from liger_autopatch.integrations.attention import is_sdpa, keywords_read
from liger_autopatch.ops.activation import functions
from .biases import biases_of

RESHAPING = frozenset("view reshape flatten unflatten".split())
TAKE_SHAPES = RESHAPING | frozenset("expand zeros ones new_zeros new_ones new_empty".split())
_MATMULS = frozenset("linear quantised_linear matmul mm addmm".split())
# Shapes tell whether one of these mixes tokens: if it did, its result would have a different number of tokens.
_SHOWN_BY_SHAPE = frozenset(
    "add sub mul div neg pow square sqrt rsqrt reciprocal exp log log1p tanh sigmoid erf abs sign silu gelu relu "
    "leaky_relu softplus logsigmoid mish clamp clamp_max clamp_min maximum minimum where masked_fill eq ne lt le gt ge "
    "and or invert dropout cast clone contiguous detach zeros_like ones_like full_like item experts "
    "mean sum var norm amax amin max min argmax logsumexp topk rms_norm layer_norm "
    "chunk split unbind cat stack transpose permute t unsqueeze squeeze expand expand_as repeat_interleave "
    "view_as_complex view_as_real zeros ones new_zeros new_ones new_empty copy repeat expm1 floor floordiv "
    "cos sin".split()
)
ALONG_A_DIMENSION = frozenset("softmax log_softmax cumsum sort gather scatter".split())
NO_MASK = "its attention has no mask that could hide padding"


class MixesTokens(Exception):
    """Padding may change the real tokens' results. The message names the operation."""


def read_by_attention(node: Node) -> list[Any]:
    """Attention's module, queries, keys, values and mask, and then the other arguments that its code reads."""
    function = stock_of(node.target)
    named, others = function.__code__.co_varnames[: function.__code__.co_argcount], keywords_read(function)
    found = [*node.args, *(node.kwargs.get(name) for name in named[len(node.args) :])]
    return found + [x for name, x in node.kwargs.items() if name not in named and (others is None or name in others)]


def rows_and_length(shape: Sequence[int]) -> tuple[int, int]:
    """Reads the shape of hidden states. A tower's may be a single row of all its images, with no batch dimension."""
    return (1, shape[0]) if len(shape) == 2 else (shape[0], shape[1])


def is_flash(attention: Node) -> bool:
    return flash.is_flash(stock_of(attention.target))


def is_causal(attention: Node, layer: nn.Module) -> bool:
    """Whether SDPA or flash attention is known to be asked for causality."""
    chosen = attention.kwargs.get("is_causal")
    chosen = getattr(follow(layer, attention.owner), "is_causal", True) if chosen is None else chosen
    return len(attention.args) <= 5 and chosen is True


class Tokens:
    """Finds the token dimensions in the shapes of one recording."""

    def __init__(self, batch: int, length: int) -> None:
        self.batch, self.length, self.count = batch, length, batch * length

    @classmethod
    def of(cls, recording: Recording) -> Tokens:
        shape = recording.inputs[1].value.shape
        if len(shape) not in (2, 3):
            raise MixesTokens("its hidden states are not rows of tokens")
        return cls(*rows_and_length(shape))

    def dims(self, value: object) -> list[int]:
        shape = value.shape if isinstance(value, Tensor) else ()
        return [dim for dim, size in enumerate(shape) if size and size % self.length == 0]

    def own_dim(self, value: Tensor) -> int | None:
        """The token dimension of a layer's input or output, where it must not be merged with another dimension."""
        dims = self.dims(value)
        if len(dims) > 1 or any(value.shape[dim] != self.length for dim in dims):
            raise MixesTokens("it takes or returns a tensor that is not one value for each token")
        return dims[0] if dims else None

    def _only_dim(self, node: Node, value: Tensor) -> int:
        dims = self.dims(value)
        if len(dims) != 1 or (value.shape[dims[0]] != self.length and value.shape[dims[0]] % self.count):
            raise MixesTokens(f"its {node.op} works across tokens")
        return dims[0]

    def _stride(self, value: Tensor, dim: int) -> int:
        """The number of values from one token to the next. One dimension may hold rows, tokens and heads together."""
        return math.prod(value.shape[dim + 1 :]) * max(value.shape[dim] // self.count, 1)

    def require_apart(self, node: Node) -> None:
        op, given = node.op.removesuffix("_"), [x.value for x in node.inputs if isinstance(x.value, Tensor)]
        sources = [x for x in given if self.dims(x)]
        results = tensors_in(node.value)
        if op == "tensor_split" and node.sized and [x.shape for x in results if x.numel()] == [given[0].shape]:
            return  # A split at the row's end leaves the row whole.
        if node.sized and op not in TAKE_SHAPES:
            raise MixesTokens(f"its {op} depends on the batch's size")
        if op == "item" or not (sources or any(map(self.dims, results))):
            return
        places, found = ([self._only_dim(node, x) for x in values] for values in (sources, results))
        is_first = bool(sources) and sources[0] is given[0]
        sizes = {x.shape[dim] for x, dim in zip((*sources, *results), (*places, *found), strict=True)}
        if not results:
            is_apart = False
        elif op in RESHAPING:  # The stride between two tokens must not change.
            is_apart = is_first and self._stride(sources[0], places[0]) == self._stride(results[0], found[0])
        elif len(sizes) > 1 and max(sizes) > self.count:
            raise MixesTokens(f"its {op} works across tokens")
        elif op in _MATMULS:
            is_apart = len(sources) == 1
        elif op in ALONG_A_DIMENSION:
            dim = node.argument(1, "dim", -1 if op == "sort" else None)
            is_apart = is_first and type(dim) is int and dim % given[0].ndim != places[0] and len(set(places)) == 1
        elif op == "scan":
            block = block_for(node.target)
            is_apart = is_first and block is not None and places[0] == block.token_dim
            is_apart &= sizes == {self.length} and all(len(x) == self.batch for x in sources)
        elif op == "getitem":
            is_apart = len(given) == 1 or not is_first
        else:
            is_apart = op in _SHOWN_BY_SHAPE or op in functions.OPERATIONS
        if not is_apart:
            raise MixesTokens(f"its {op} is not known to treat each token by itself")

    def require_hidden(self, node: Node, layer: nn.Module) -> None:
        """Requires that attention cannot see the padding. The caller must check that any mask does hide it."""
        _, q, k, v, mask, *rest = read_by_attention(node)
        biases = [x for x in biases_of(node) if x.op == "input" and self.dims(x.value) in ([2], [2, 3])]
        others = [x for x in leaves_of(rest) if isinstance(x, Node) and x not in biases]
        if not all(isinstance(x, Node) for x in (q, k, v)) or any(self.dims(x.value) for x in others):
            raise MixesTokens("its attention takes more for each token than queries, keys and values")
        keys = self.dims(k.value)
        if self.dims(q.value) != [2] or keys not in ([], [2]) or self.dims(v.value) != keys:
            raise MixesTokens("its attention does not run along the rows")
        if is_flash(node) and not keys and (is_causal(node, layer) or node.kwargs.get("sliding_window") is not None):
            raise MixesTokens("its attention lines its last query up with another sequence's last key")
        if mask is not None:
            is_padding = is_flash(node) and isinstance(mask, Node) and mask.value.ndim == 2
            expected = [1] * len(keys) if is_padding else [2, 3][: 1 + len(keys)]
            if not isinstance(mask, Node) or mask.op != "input" or self.dims(mask.value) != expected:
                raise MixesTokens("its attention's mask is made inside the layer")
            return
        starts = node.kwargs.get(flash.STARTS) if is_flash(node) else None
        if isinstance(starts, Node) and starts.op == "input" and starts is node.kwargs.get(flash.KEY_STARTS):
            return  # Each query sees only its own document, and the last of those ends before any bucket padding.
        if keys and not ((is_sdpa(stock_of(node.target)) or is_flash(node)) and is_causal(node, layer)):
            raise MixesTokens(NO_MASK)


def require_tokens_apart(recording: Recording, layer: nn.Module) -> Tokens:
    """Raises MixesTokens if the layer can run only at the exact length of its batch."""
    tokens = Tokens.of(recording)
    for node in recording.nodes:
        if node.op == "attention":
            tokens.require_hidden(node, layer)
        elif node.op not in ("input", "parameter"):
            tokens.require_apart(node)
    return tokens
