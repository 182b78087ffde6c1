"""Logits that are described rather than computed, and the losses that can be taken of them as they are."""

from .creation import defer_dense, defer_head
from .source import Source, checkpointed_region
from .tensor import DeferredLogits, dense_if_read

__all__ = ["DeferredLogits", "Source", "checkpointed_region", "defer_dense", "defer_head", "dense_if_read"]
