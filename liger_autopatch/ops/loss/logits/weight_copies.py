"""Lets calls of a head share one copy of its weight. A script may call it on many slices before one backward pass."""

from __future__ import annotations

import collections
import weakref

import torch
from torch import Tensor

from .streams import Origin

MOST_HEADS = 8  # that take turns, as a student and its teachers do
_recent: collections.deque[tuple[weakref.ref[Tensor], Origin]] = collections.deque(maxlen=MOST_HEADS)


def _form(x: Tensor) -> tuple:
    return x.shape, x.dtype, x.device, x.is_inference()


def shared(copy: Tensor, origin: Origin) -> Tensor:
    """An equal copy that is still in use, or else this one. A weight can change unseen, so their values are compared,
    which waits for the GPU. The caller holds the sources' lock."""
    if origin.is_captured:
        return copy
    for at, (reference, made) in reversed(list(enumerate(_recent))):
        other = reference()
        if other is None:
            del _recent[at]
        elif _form(other) == _form(copy) and made.is_current() and torch.equal(other, copy):
            return other
    _recent.append((weakref.ref(copy), origin))
    return copy
