"""Seeded batches of random tokens: dense, padded on the right, or packed."""

import itertools
import math
import random
from collections.abc import Iterator, Sequence

import torch
from torch.nn.utils.rnn import pad_sequence

from benchmarks.training.workloads import Lengths, Workload

Batch = dict[str, torch.Tensor]
IGNORED = -100
PAD_TOKEN = 0
VARIED_BATCHES = 5


def document_lengths(lengths: Lengths, seed: int = 0) -> Iterator[int]:
    generator = random.Random(seed)
    while True:
        drawn = round(generator.lognormvariate(math.log(lengths.median), lengths.sigma))
        yield min(max(drawn, lengths.shortest), lengths.longest)


def lengths_that_fill(row: int, lengths: Iterator[int]) -> list[int]:
    """The last document is cut where the row ends."""
    taken = []
    while row:
        taken.append(min(next(lengths), row))
        row -= taken[-1]
    return taken


def labels_of(document: torch.Tensor, prompt_share: float) -> torch.Tensor:
    labels = document.clone()
    labels[: int(len(document) * prompt_share)] = IGNORED
    return labels


def padded(documents: Sequence[torch.Tensor], prompt_share: float) -> Batch:
    return {
        "input_ids": pad_sequence(list(documents), True, PAD_TOKEN),
        "attention_mask": pad_sequence([torch.ones_like(document) for document in documents], True),
        "labels": pad_sequence([labels_of(document, prompt_share) for document in documents], True, IGNORED),
    }


def packed(documents: Sequence[torch.Tensor], prompt_share: float) -> Batch:
    positions = torch.cat([torch.arange(len(document)) for document in documents])
    labels = torch.cat([labels_of(document, prompt_share) for document in documents])
    return {
        "input_ids": torch.cat(list(documents))[None],
        "position_ids": positions[None],
        "labels": labels.masked_fill(positions == 0, IGNORED)[None],  # no document predicts the next one's start
    }


def draw_documents(lengths: Sequence[int], vocabulary: int, generator: torch.Generator) -> Sequence[torch.Tensor]:
    return torch.randint(vocabulary, (sum(lengths),), generator=generator).split(list(lengths))


def draw_batches(workload: Workload, count: int = VARIED_BATCHES) -> list[Batch]:
    """One batch where every step has the same lengths, and `count` where they vary."""
    generator, vocabulary = torch.Generator().manual_seed(0), workload.shape.vocabulary
    if workload.documents is None:
        rows = draw_documents([workload.length] * workload.batch, vocabulary, generator)
        return [
            {name: value for name, value in padded(rows, workload.prompt_share).items() if name != "attention_mask"}
        ]
    stream, batches = document_lengths(workload.documents), []
    for _ in range(count):
        if workload.packed:
            lengths, collate = lengths_that_fill(workload.length, stream), packed
        else:
            lengths, collate = list(itertools.islice(stream, workload.batch)), padded
        batches.append(collate(draw_documents(lengths, vocabulary, generator), workload.prompt_share))
    return batches
