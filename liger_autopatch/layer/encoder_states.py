"""Proves from a decoder layer's recording that padding at the end of its encoder's states changes nothing.

Each operation on those states must treat each token by itself, until they are the keys and values of masked attention.
"""

from __future__ import annotations

from liger_autopatch.core.tracing.graph import Node
from liger_autopatch.core.tracing.recording import Recording
from liger_autopatch.core.trees import leaves_of, tensors_in
from .biases import biases_of
from .tokens import MixesTokens, Tokens, read_by_attention


def _require_hidden(node: Node, tokens: Tokens) -> None:
    _, q, k, v, mask, *rest = read_by_attention(node)
    if not isinstance(mask, Node) or mask.op != "input":
        raise MixesTokens("its cross attention has no mask that could hide padding")
    biases, others = biases_of(node), [x for x in leaves_of(rest) if isinstance(x, Node)]
    expected = [(q, []), (k, [2]), (v, [2]), (mask, [3]), *[(x, [3] if x in biases else []) for x in others]]
    if any(tokens.dims(x.value) != dims for x, dims in expected) or any(x.op != "input" for x in biases):
        raise MixesTokens("its cross attention takes more from the encoder than keys and values")


def encoder_tokens(recording: Recording) -> Tokens:
    """Raises MixesTokens if the layer can run only at the exact length of the encoder's states."""
    if recording.encoder_length is None:
        raise MixesTokens("it is given no encoder's states")
    tokens = Tokens(Tokens.of(recording).batch, recording.encoder_length)
    for node in recording.nodes:
        values = tensors_in([node.value, *(x.value for x in node.inputs)])
        if node.op == "input" or not any(map(tokens.dims, values)):
            continue
        if node.op == "attention":
            _require_hidden(node, tokens)
        elif node.op.startswith("dropout") or node.op == "scan":
            raise MixesTokens(f"it runs {node.op} on the encoder's states")
        else:
            tokens.require_apart(node)
    if any(tokens.dims(x.value) for x in leaves_of(recording.output) if isinstance(x, Node) and x.op != "input"):
        raise MixesTokens("it returns a value for each of the encoder's tokens")
    return tokens
