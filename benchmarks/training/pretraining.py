"""Trains a model from scratch on tokenised text, as a job in a process of its own."""

import itertools
import math
from typing import Any

import numpy as np
import torch

from benchmarks.harness import device
from benchmarks.training import batches, providers
from benchmarks.training.models import build_model, draw_weights
from benchmarks.training.workloads import Workload

LEARNING_RATE = 5e-4
EVALUATIONS = 20


def learning_rate_share(progress: float) -> float:
    """A linear warm-up over the first tenth, then a cosine down to a tenth."""
    return min(1.0, 10 * progress) * (0.55 + 0.45 * math.cos(math.pi * progress))


def collate(rows: torch.Tensor, lengths: torch.Tensor | None) -> batches.Batch:
    """With `lengths`, each row is cut to its own and padded on the right."""
    if lengths is None:
        batch = {"input_ids": rows, "labels": rows}
    else:
        # Every batch has the same width, which spares the stock runs a cuDNN plan at each step.
        real = torch.arange(rows.shape[1]) < lengths[:, None]
        batch = {
            "input_ids": rows.where(real, batches.PAD_TOKEN),
            "attention_mask": real.long(),
            "labels": rows.where(real, batches.IGNORED),
        }
    return {name: value.to(device.name()) for name, value in batch.items()}


def _unpad_counts(provider: str) -> dict[str, int]:
    if not providers.selection_of(provider):
        return {}
    import liger_autopatch

    entries = liger_autopatch.report().symbols
    return {name: sum(getattr(entry, f"{name}_tokens") for entry in entries) for name in ("skipped", "uncomputed")}


def train(
    workload: Workload, provider: str, data: str, held_out_batches: int, steps: int, order: int
) -> dict[str, Any]:
    rows = torch.from_numpy(np.load(data))
    rows = rows[torch.randperm(len(rows), generator=torch.Generator().manual_seed(0))]
    lengths = workload.documents and torch.tensor(
        list(itertools.islice(batches.document_lengths(workload.documents), len(rows)))
    )
    held_out, trained = torch.arange(len(rows)).tensor_split([held_out_batches * workload.batch])
    generator = torch.Generator().manual_seed(order)
    epochs = math.ceil(steps * workload.batch / len(trained))
    indices = torch.cat([trained[torch.randperm(len(trained), generator=generator)] for _ in range(epochs)])

    model = build_model(workload)
    draw_weights(model)
    optimizer = torch.optim.AdamW(model.parameters(), lr=LEARNING_RATE, betas=(0.9, 0.95), fused=True)
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: learning_rate_share((step + 1) / steps))

    if lengths is not None and providers.selection_of(provider):
        from liger_autopatch.batch.unpadding import pattern

        pattern.LEAST_WORK_IN_BACKWARD = 0, 0  # This model is too small to gain from skipping in backward alone.

    def loss_of(batch: torch.Tensor, keeps_outputs: bool = True) -> torch.Tensor:
        inputs = collate(rows[batch], None if lengths is None else lengths[batch])
        if not keeps_outputs:
            return model(**inputs).loss
        outputs = model(**inputs)
        return outputs.loss

    training, evaluations = [], {}
    for step, batch in enumerate(indices.split(workload.batch)[:steps], start=1):
        loss = loss_of(batch, keeps_outputs=step % 2 == 1)  # A padded run so skips its padding in both ways.
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
        training.append(loss.detach())
        if step % max(1, steps // EVALUATIONS) == 0 or step == steps:
            with torch.no_grad():
                losses = [loss_of(part) for part in held_out.split(workload.batch)]
            evaluations[step] = torch.stack(losses).mean().item()
    curve = torch.stack(training).tolist()
    if not all(map(math.isfinite, [*curve, *evaluations.values()])):
        raise ValueError("the loss is not finite")
    return {
        "training": dict(enumerate(curve, start=1)),
        "held-out": evaluations,
        "parameters": model.num_parameters(),
        "calls": providers.kernel_use(provider)[0],
        **_unpad_counts(provider),
    }
