"""The job behind `fixtures/report.json`: calls that reach a kernel, one that falls back, and code with no match."""

import torch

from tests.support.activation import ignore_speed_thresholds
from tests.support.models import tiny_batch, tiny_model

# The kernels are named, so that one added to `all` does not change the counts.
OPTIONS = ("-k", "rms_norm,rope,swiglu,flce", "--verify", "2")

if __name__ == "__main__":
    ignore_speed_thresholds()
    for model in (tiny_model("llama"), tiny_model("mistral", hidden_act="mish")):
        model(**tiny_batch(model)).loss.backward()
    model.model.norm.double()(torch.ones(2, model.config.hidden_size, dtype=torch.float64, device=model.device))
