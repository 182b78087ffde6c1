"""Logits that are described rather than computed, and the losses that can be taken of them as they are."""

from .creation import defer_dense, defer_head, require_support
from .source import Source, copy_weights
from .tensor import DeferredLogits, dense_if_read

__all__ = [
    "DeferredLogits",
    "Source",
    "copy_weights",
    "defer_dense",
    "defer_head",
    "dense_if_read",
    "require_support",
]
