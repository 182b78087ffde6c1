"""Seeded batches of random tokens: dense, padded on the right, or packed."""

import itertools
import math
import random
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch.nn.utils.rnn import pad_sequence

from benchmarks.harness import device
from benchmarks.training.workloads import Lengths, Workload

Batch = dict[str, Any]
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


def padding_free(documents: Sequence[torch.Tensor], prompt_share: float) -> Batch:
    """As `DataCollatorWithFlattening` gives it, with the boundaries that spare flash attention a wait in each layer."""
    lengths = [len(document) for document in documents]
    starts = torch.tensor([0, *itertools.accumulate(lengths)], dtype=torch.int32)
    boundaries = dict.fromkeys(("cu_seq_lens_q", "cu_seq_lens_k"), starts)
    return packed(documents, prompt_share) | boundaries | dict.fromkeys(("max_length_q", "max_length_k"), max(lengths))


def collator_of(workload: Workload) -> Callable[[Sequence[torch.Tensor], float], Batch]:
    return padding_free if workload.padding_free else packed if workload.packed else padded


def on_device(batch: Batch) -> Batch:
    return {name: x.to(device.name()) if isinstance(x, torch.Tensor) else x for name, x in batch.items()}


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
    stream, collate, batches = document_lengths(workload.documents), collator_of(workload), []
    for _ in range(count):
        if workload.packed:
            lengths = lengths_that_fill(workload.length, stream)
        else:
            lengths = list(itertools.islice(stream, workload.batch))
        batches.append(collate(draw_documents(lengths, vocabulary, generator), workload.prompt_share))
    return batches
