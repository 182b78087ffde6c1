"""The stock training script: nothing here knows of any provider's kernels."""

from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F

from benchmarks.harness import device
from benchmarks.training.batches import IGNORED, VARIED_BATCHES, Batch, draw_batches, on_device
from benchmarks.training.models import build_model, draw_weights
from benchmarks.training.workloads import Workload

DPO_BETA = 0.1
TEMPERATURE = 2


def seeded_model(workload: Workload) -> Any:
    model = build_model(workload)
    draw_weights(model)
    return model


class Step:
    """Forward, backward and fused AdamW. A call returns the loss.

    Calls go round the workload's seeded batches.
    """

    def __init__(self, workload: Workload, model: Any = None) -> None:
        self.workload = workload
        self.model = seeded_model(workload) if model is None else model
        self.teacher = workload.teacher and seeded_model(replace(workload, shape=workload.teacher)).eval()
        self.trainable = [parameter for parameter in self.model.parameters() if parameter.requires_grad]
        self.optimizer = torch.optim.AdamW(self.trainable, lr=1e-5, fused=True)
        self.draw_batches(workload.length)

    def draw_batches(self, length: int, count: int = VARIED_BATCHES) -> None:
        batches = draw_batches(replace(self.workload, length=length), count)
        self.batches = list(map(on_device, batches))
        self.taken = 0

    def __call__(self) -> torch.Tensor:
        loss = self.loss()
        loss.backward()
        self.optimizer.step()
        self.optimizer.zero_grad()
        return loss.detach()

    def loss(self) -> torch.Tensor:
        """The loss of the next batch."""
        batch = self.batches[self.taken % len(self.batches)]
        self.taken += 1
        with torch.autocast(device.name(), torch.bfloat16, enabled=self.workload.autocast):
            if self.workload.task == "dpo":
                return self.dpo_loss(batch)
            if self.workload.task == "distill":
                return self.distillation_loss(batch["input_ids"])
            if self.workload.keeps_outputs:
                outputs = self.model(**batch, use_cache=False)
                return outputs.loss
            return self.model(**batch, use_cache=False).loss

    def dpo_loss(self, batch: Batch) -> torch.Tensor:
        """Length-normalised DPO plus the chosen answers' likelihood, against a uniform reference, which cancels."""
        tokens = batch["input_ids"]
        logits = self.model(input_ids=tokens, use_cache=False).logits
        per_token = logits[:, :-1].float().log_softmax(-1).gather(-1, tokens[:, 1:, None]).squeeze(-1)
        in_answer = batch["labels"][:, 1:] != IGNORED
        chosen, rejected = ((per_token * in_answer).sum(-1) / in_answer.sum(-1)).chunk(2)
        return -F.logsigmoid(DPO_BETA * (chosen - rejected)).mean() - chosen.mean()

    def distillation_loss(self, tokens: torch.Tensor) -> torch.Tensor:
        def log_probabilities(model: Any) -> torch.Tensor:
            return F.log_softmax(model(input_ids=tokens, use_cache=False).logits.float() / TEMPERATURE, dim=-1)

        with torch.no_grad():
            teacher = log_probabilities(self.teacher)
        return F.kl_div(log_probabilities(self.model), teacher, reduction="sum", log_target=True) / tokens.numel()
