"""Finds the tokens that repeat the beginning of another row. It works on the CPU, and does not wait for the GPU."""

from __future__ import annotations

import itertools
import math

import numpy as np
from numpy.typing import NDArray


def could_save(ids: NDArray, real: NDArray, wanted: float) -> bool:
    """Whether shared prefixes could add up to `wanted` real tokens. This quickly rules out most batches.

    All rows but one may hold copies, so some row would need `wanted / (rows - 1)` of them.
    """
    depth = max(math.ceil(wanted / (len(ids) - 1)), 1)
    spans = zip(ids, real.argmax(1).tolist(), real.sum(1).tolist(), strict=True)
    beginnings = [row[first : first + depth].tobytes() for row, first, length in spans if length >= depth]
    return len(set(beginnings)) < len(beginnings)


def find_sources(tokens: NDArray, real: NDArray, with_padding: bool) -> NDArray:
    """For each place in the flattened batch, the place whose results it can use. That is itself, unless it is a copy.

    `tokens` is (rows, length, features), and holds all that tells two tokens apart. A row's real tokens are adjacent.
    A padded position may attend to its whole row, so it is a copy only `with_padding`, and only in an equal row.
    """
    sources = np.arange(real.size).reshape(real.shape)
    firsts, lengths = real.argmax(1).tolist(), real.sum(1).tolist()
    texts = [row[first : first + length] for row, first, length in zip(tokens, firsts, lengths, strict=True)]
    # In sorted order, no earlier row has a longer prefix in common with a row than the one just before it.
    order = sorted(range(len(texts)), key=lambda row: (texts[row].tobytes(), firsts[row]))
    for before, row in itertools.pairwise(order):
        shorter = min(lengths[before], lengths[row])
        differs = np.flatnonzero((texts[before][:shorter] != texts[row][:shorter]).any(1))
        common = int(differs[0]) if len(differs) else shorter
        sources[row, firsts[row] :][:common] = sources[before, firsts[before] :][:common]
        is_alike = with_padding and common == lengths[before] == lengths[row] and firsts[before] == firsts[row]
        if is_alike and np.array_equal(tokens[before], tokens[row]):
            sources[row] = sources[before]
    return sources.ravel()
