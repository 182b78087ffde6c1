"""Records one model type's steps with whichever `liger_autopatch` this process imports."""

import hashlib
import traceback

import torch

import liger_autopatch as la
from liger_autopatch.config import KERNELS
from tests.release.settings import FAMILIES, SETTINGS, settings_of
from tests.support.activation import activate_afresh
from tests.support.compare import DEVICE
from tests.support.configs import tiny_config
from tests.support.media import caption_batch
from tests.support.models import build, tiny_batch
from tests.support.steps import run_step

# The release has no kernel to compare these with.
ADDED_SINCE = ("attention", "unpad", "replay", "delta_rule", "ssm_scan", "causal_conv", "distillation", "tiled_mlp")
_MAX_PARAMETERS = 20_000_000


def record_type(model_type):
    """{setting: {"tensors": {name: digest}, "calls": {symbol: counts}}}; a setting that raises has only "error"."""
    recording = {}
    for name in settings_of(model_type):
        try:
            recording[name] = _record(model_type, SETTINGS[name])
        except Exception as error:
            recording[name] = {"error": type(error).__name__, "traceback": traceback.format_exc(limit=-6)}
    return recording


def _record(model_type, setting):
    la.deactivate()
    _require_tiny(model_type)
    model = setting.model(model_type)
    if setting.autocast:
        model.forward = torch.autocast(DEVICE.type, torch.bfloat16)(model.forward)
    make_batch = caption_batch if model_type == "git" else tiny_batch
    activate_afresh(",".join(name for name in KERNELS if name not in ADDED_SINCE))
    tensors = {}
    # Some fusions start only once a first step has shown how the modules follow each other.
    for step in range(2 if model_type in FAMILIES else 1):
        results = run_step(model, make_batch(model, seed=step), seed=step)
        tensors |= {f"step {step + 1}: {name}": digest(value) for name, value in results.items()}
    rows = la.report().as_dict()["symbols"]
    calls = {f"{r['module']}.{r['name']} on {r['kernel']}": [r["kernel_calls"], r["stock_calls"]] for r in rows}
    return {"tensors": tensors, "calls": calls}


def digest(tensor):
    """The norm is there for the reader: it tells another rounding from another result."""
    if tensor is None:
        return "None"
    bits = hashlib.sha256(tensor.contiguous().flatten().view(torch.uint8).numpy()).hexdigest()[:12]
    return f"{tensor.dtype}{list(tensor.shape)} {bits} norm {tensor.double().norm():.9g}".removeprefix("torch.")


def _require_tiny(model_type):
    """The sweep's guard against exhausting memory. The sweep's own cannot be imported beside an older package."""
    try:
        with torch.device("meta"):
            size = build(tiny_config(model_type)).num_parameters()
    except NotImplementedError:
        return
    if size > _MAX_PARAMETERS:
        raise ValueError(f"the tiny configuration still has {size:,} parameters")
