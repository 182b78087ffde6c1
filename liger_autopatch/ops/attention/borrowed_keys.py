"""Lets the code around a layer collect the keys and values that its attention receives."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Iterator, Sequence

from torch import Tensor


class _Borrower(threading.local):
    tensors: list[Tensor] | None = None


_borrower = _Borrower()


@contextlib.contextmanager
def collecting(is_wanted: bool = True) -> Iterator[list[Tensor]]:
    outer, tensors = _borrower.tensors, list[Tensor]()
    try:
        _borrower.tensors = tensors if is_wanted else None
        yield tensors
    finally:
        _borrower.tensors = outer


def are_wanted() -> bool:
    return _borrower.tensors is not None


def lend(keys_and_values: Sequence[Tensor]) -> None:
    if _borrower.tensors is not None:
        _borrower.tensors += keys_and_values
