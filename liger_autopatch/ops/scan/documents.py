"""Document boundaries for scans and convolutions. Each token has an id, which changes between documents."""

from __future__ import annotations

import torch
from torch import Tensor


def continues(documents: Tensor | None, like: Tensor) -> Tensor:
    """A (batch, length) tensor in the dtype of `like`: 0 where a row's later documents start, and 1 elsewhere."""
    kept = like.new_ones(like.shape[:2])
    if documents is not None:
        kept[:, 1:] = documents[:, 1:] == documents[:, :-1]
    return kept


def with_sorted_documents(spec: object, inputs: tuple) -> tuple[object, tuple]:
    """Completes a validation sample. Sorting its last input, the random document ids, makes a few long documents."""
    *others, documents = inputs
    return spec, inputs if documents is None else tuple.__new__(type(inputs), (*others, documents.sort().values))


def require_tensors(**arguments: object) -> None:
    for name, x in arguments.items():
        if not isinstance(x, Tensor):
            raise TypeError(f"{name} must be a tensor, not {type(x).__name__}")


def require_shape(name: str, x: Tensor | None, *shape: int) -> None:
    if x is not None and x.shape != shape:
        raise ValueError(f"{name} has shape {tuple(x.shape)}; the other arguments need it to be {shape}")


def require_documents(documents: Tensor | None, batch: int, length: int, device: torch.device) -> None:
    require_shape("documents", documents, batch, length)
    if documents is not None and (documents.dtype not in (torch.int32, torch.int64) or documents.device != device):
        raise ValueError(f"documents are {documents.dtype} on {documents.device}; use int32 or int64 on {device}")
