"""Skips the workloads that the installed packages cannot run."""

import pytest

from benchmarks.training import providers


def runnable(workload):
    if workload.lora_rank:
        pytest.importorskip("peft")
    if workload.quantised:
        pytest.importorskip("bitsandbytes")
    if not providers.has_model(workload):
        pytest.skip("this transformers lacks the model")
    return workload
