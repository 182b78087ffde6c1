"""A plain loop under FSDP 2 on one rank, with as much of Trainer's interface as `trainer_cell.py` uses."""

import tempfile
from collections.abc import Sequence
from typing import Any

import torch
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from transformers import TrainerCallback, TrainerControl, TrainerState

from benchmarks.harness import device
from benchmarks.training.batches import collator_of, on_device
from benchmarks.training.workloads import Workload


class ShardedLoop:
    def __init__(self, model: Any, rows: Sequence[torch.Tensor], workload: Workload, logging_steps: int) -> None:
        self.model, self.rows, self.batch, self.logging_steps = model, rows, workload.batch, logging_steps
        self.data_collator = lambda chosen: collator_of(workload)(chosen, 0)
        self.state, self.callbacks = TrainerState(), list[TrainerCallback]()

    def add_callback(self, callback: TrainerCallback) -> None:
        self.callbacks.append(callback)

    def remove_callback(self, kind: type) -> None:
        self.callbacks = [callback for callback in self.callbacks if not isinstance(callback, kind)]

    def train(self) -> None:
        with tempfile.TemporaryDirectory() as folder:
            backend = "nccl" if device.on_gpu() else "gloo"
            torch.distributed.init_process_group(backend, f"file://{folder}/store", rank=0, world_size=1)
            try:
                mesh = init_device_mesh(device.name(), (1,))
                for module in (*self.model.get_decoder().layers, self.model):
                    fully_shard(module, mesh=mesh)
                self._take_steps()
            finally:
                torch.distributed.destroy_process_group()

    def _take_steps(self) -> None:
        self.optimizer = torch.optim.AdamW(self.model.parameters(), lr=1e-5, fused=True)
        state, control, losses = self.state, TrainerControl(), []
        for callback in self.callbacks:
            callback.on_train_begin(None, state, control)
        for start in range(0, len(self.rows), self.batch):
            batch = self.data_collator(self.rows[start : start + self.batch])
            loss = self.model(**on_device(batch)).loss
            loss.backward()
            losses.append(loss.detach())
            state.global_step += 1
            if len(losses) == self.logging_steps:
                self._log(losses)
            self.optimizer.step()
            self.optimizer.zero_grad()
            for callback in self.callbacks:
                callback.on_step_end(None, state, control)
            if control.should_training_stop:
                return

    def _log(self, losses: list[torch.Tensor]) -> None:
        norm = torch.nn.utils.get_total_norm([x.grad.to_local() for x in self.model.parameters()])
        mean = torch.stack(losses).float().mean()
        self.state.log_history.append({"step": self.state.global_step, "loss": mean.item(), "grad_norm": norm.item()})
        losses.clear()
