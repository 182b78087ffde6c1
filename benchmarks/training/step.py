"""The stock training script: nothing here knows of any provider's kernels."""

from typing import Any

import torch
import torch.nn.functional as F

from benchmarks.harness import device
from benchmarks.training.models import build_model, draw_weights
from benchmarks.training.workloads import Workload

DPO_BETA = 0.1


class Step:
    """Forward, backward and fused AdamW on one seeded batch, or the decoding of one token. A call returns the loss."""

    def __init__(self, workload: Workload, model: Any = None) -> None:
        if model is None:
            model = build_model(workload)
            draw_weights(model)
        self.workload = workload
        self.model = model
        trainable = [parameter for parameter in model.parameters() if parameter.requires_grad]
        self.optimizer = torch.optim.AdamW(trainable, lr=1e-5, fused=True)
        self.cache: Any = None
        self.draw_batch(workload.length)

    def draw_batch(self, length: int) -> None:
        size = (self.workload.batch, length)
        generator = torch.Generator().manual_seed(0)
        self.tokens = torch.randint(self.workload.shape.vocabulary, size, generator=generator).to(device.name())
        self.labels = self.tokens.clone()
        self.labels[:, : int(length * self.workload.prompt_share)] = -100

    def __call__(self) -> torch.Tensor:
        loss = self.loss()
        if self.workload.task != "decode":
            loss.backward()
            self.optimizer.step()
            self.optimizer.zero_grad()
        return loss.detach()

    def loss(self) -> torch.Tensor:
        with torch.autocast(device.name(), torch.bfloat16, enabled=self.workload.autocast):
            if self.workload.task == "decode":
                return self.decode()
            if self.workload.task == "dpo":
                return self.dpo_loss()
            return self.model(input_ids=self.tokens, labels=self.labels, use_cache=False).loss

    def dpo_loss(self) -> torch.Tensor:
        """Length-normalised DPO plus the chosen answers' likelihood, against a uniform reference, which cancels."""
        logits = self.model(input_ids=self.tokens, use_cache=False).logits
        per_token = logits[:, :-1].float().log_softmax(-1).gather(-1, self.tokens[:, 1:, None]).squeeze(-1)
        in_answer = self.labels[:, 1:] != -100
        chosen, rejected = ((per_token * in_answer).sum(-1) / in_answer.sum(-1)).chunk(2)
        return -F.logsigmoid(DPO_BETA * (chosen - rejected)).mean() - chosen.mean()

    @torch.no_grad()
    def decode(self) -> torch.Tensor:
        """The logits' mean square stands in for the loss."""
        if self.cache is None:
            self.cache = self.model(input_ids=self.tokens[:, :-1], use_cache=True, logits_to_keep=1).past_key_values
        logits = self.model(input_ids=self.tokens[:, -1:], past_key_values=self.cache, use_cache=True).logits
        self.cache.crop(-1)
        return logits[:, -1].float().square().mean()
