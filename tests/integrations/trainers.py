"""Settings, data and results for transformers' Trainer and the trainers built on it."""

import torch
from transformers import Trainer, TrainingArguments

from tests.integrations.loops import LEARNING_RATE, batch, changes, weights_of
from tests.support.compare import DEVICE


def settings(folder, **overrides):
    return {
        "output_dir": str(folder),
        "max_steps": 2,
        "per_device_train_batch_size": 2,
        "per_device_eval_batch_size": 2,
        "optim": "sgd",
        "learning_rate": LEARNING_RATE,
        "lr_scheduler_type": "constant",
        "logging_steps": 1,
        "save_strategy": "no",
        "report_to": [],
        "disable_tqdm": True,
        "use_cpu": DEVICE.type == "cpu",
        "dataloader_pin_memory": False,
    } | overrides


def examples(count=16, seed=0):
    rows = batch(seed, rows=count, device="cpu")
    return [{name: values[index] for name, values in rows.items()} for index in range(count)]


def make_trainer(model, folder, seed=0, extras=None, **overrides):
    arguments = TrainingArguments(**settings(folder, **overrides))
    return Trainer(model, arguments, train_dataset=examples(seed=seed), eval_dataset=examples(4, 9), **extras or {})


def results_of(trainer, weights=weights_of, **options):
    before = weights(trainer.model)
    loss = trainer.train(**options).training_loss
    norms = [float(record["grad_norm"]) for record in trainer.state.log_history if "grad_norm" in record]
    return {"loss": loss, "gradient norms": torch.tensor(norms)} | changes(before, weights(trainer.model))
