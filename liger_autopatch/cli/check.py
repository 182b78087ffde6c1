"""`liger-run --check MODEL`: what each kernel would replace and what stays slow, found without weights or a GPU."""

from __future__ import annotations

import dataclasses
import sys
from collections.abc import Iterable, Iterator

import transformers
from torch import nn

from liger_autopatch import api, reporting
from liger_autopatch.config import KERNELS, Settings
from liger_autopatch.core.runtime import NOT_ON_GPU
from liger_autopatch.integrations.peft import has_lora
from liger_autopatch.reporting import Entry
from .fast_paths import forecast
from .meta_run import run_on_meta
from .skeleton import Skeleton, load

# Whether these apply depends on the training script, or is decided only for tensors that a kernel can read.
_NEED_A_REAL_RUN = {
    "cross_entropy", "fused_logprobs", "distillation", "lora", "qk_norm_rope", "tied_embedding", "tiled_mlp",
    "shared_prefix", "decode", "vision",
}  # fmt: skip
_FORECAST = {"unpad", "replay"}  # These have a section of their own.
_HEAVY = {
    "attention": "attention",
    "delta_rule": "the scan",
    "ssm_scan": "the scan",
    "causal_conv": "the convolution",
    "moe": "the experts",
    "swiglu": "the MLP",
    "lora": "the adapter",
    "fused_linear_cross_entropy": "the head, which builds its full logits",
}


def check(model: str, kernels: Iterable[str], trust_remote_code: bool = False) -> int:
    """Print the findings for a model type, folder or Hub id, and return the exit status."""
    selected = frozenset(kernels)
    try:
        skeleton = load(model, trust_remote_code)
    except Exception as error:
        print(f"liger-run: cannot check {model!r}: {_explain(error)}", file=sys.stderr)
        return 2
    entries, fast_paths, stopped_by = _recognise(skeleton.model, selected)
    print(f"{model}: {skeleton.title}, transformers {transformers.__version__}")
    print(*_findings(entries, selected), sep="\n")
    if fast_paths:
        print("\nPadding and replay:", *fast_paths, sep="\n  ")
    slow = dict.fromkeys([*_slow_parts(entries), *_slow_settings(skeleton, selected)])
    print("\nWill stay slow:", *slow or ["nothing that shows here"], sep="\n  ")
    print("\nYour script's hooks, masks and settings can change this. A real run's report shows how.")
    if stopped_by:
        print(f"\nThe forward pass needs real values ({_explain(stopped_by)}).")
        print("Its parts were checked one by one, but the loss and fusions may be missing above.")
    return 0


def _recognise(skeleton: nn.Module, kernels: frozenset[str]) -> tuple[list[Entry], list[str], Exception | None]:
    """`apply` checks every part, vision towers too. The forward pass adds the loss, the fusions and real arguments."""
    reporting.reset()
    try:
        surveyed = api.apply(skeleton, kernels).symbols
        api.activate(kernels)  # As in a job, this also patches the functions that no class names directly.
        reporting.settings = Settings(log="quiet")  # Strict mode would raise on meta tensors.
        stopped_by, loops = run_on_meta(skeleton)
        has_scan_kernel = {x.module for x in api.report().symbols if _HEAVY.get(x.kernel) == "the scan"}
        for module, name in loops:
            if module not in has_scan_kernel and not module.startswith(("torch.", "liger_autopatch.")):
                reporting.entry(module, name, "ssm_scan").note("it loops over the tokens in Python, and has no kernel")
        entries = dict.fromkeys([*surveyed, *api.report().symbols])
        found = [dataclasses.replace(entry) for entry in entries if entry.kernel in kernels - _FORECAST]
        return found, forecast(skeleton, kernels, _attention_obstacle(found)), stopped_by
    finally:
        api.deactivate()
        reporting.reset()  # Otherwise the process would warn at exit that a model ran and no kernel did.


def _attention_obstacle(entries: list[Entry]) -> str | None:
    """Why attention stays stock, if none in the model has a kernel. Only our attention can run on a flat row."""
    attention = [entry for entry in entries if entry.kernel == "attention"]
    reasons = [reason for entry in attention for reason in entry.reasons if reason != NOT_ON_GPU]
    return reasons[0] if reasons and not any(entry.formula for entry in attention) else None


def _findings(entries: list[Entry], selected: frozenset[str]) -> Iterator[str]:
    width = max(map(len, KERNELS))
    replaced, left, rest = [], [], set(selected) - _FORECAST
    for entry in sorted(entries, key=lambda entry: (list(KERNELS).index(entry.kernel), entry.name)):
        # A class can be in both lists, since its instances may be configured differently.
        start = f"  {entry.kernel:<{width}}  {entry.name}: "
        if entry.formula and (not entry.reasons or NOT_ON_GPU in entry.reasons):
            replaced.append(start + entry.formula)
            rest.discard(entry.kernel)
        if lines := [start + reason for reason in entry.reasons if reason != NOT_ON_GPU]:
            left += lines
            rest.discard(entry.kernel)
    for title, lines in (("Would be replaced", replaced), ("Left as it is", left)):
        if lines:
            yield f"\n{title}:"
            yield from dict.fromkeys(lines)
    for title, names in (
        ("Nothing found for", rest - _NEED_A_REAL_RUN),
        ("Decided at run time", rest & _NEED_A_REAL_RUN),
    ):
        if names:
            yield f"\n{title}: {', '.join(name for name in KERNELS if name in names)}"


def _slow_parts(entries: list[Entry]) -> Iterator[str]:
    for entry in entries:
        reasons = [reason for reason in entry.reasons if reason != NOT_ON_GPU]
        if entry.kernel in _HEAVY and reasons and dataclasses.replace(entry, reason=reasons[0]).has_fallen_back:
            yield f"{_HEAVY[entry.kernel]}, in {entry.name}: {reasons[0]}"


def _slow_settings(skeleton: Skeleton, selected: frozenset[str]) -> Iterator[str]:
    model, _, adapter = skeleton
    if adapter is not None and not any(has_lora(module) for module in model.modules()):
        yield f"the adapter: {adapter.peft_type.value} has no kernel, so it runs PEFT's own code"
    quantisation = getattr(model.config, "quantization_config", None)
    if isinstance(quantisation, dict) and not quantisation.get("load_in_4bit"):
        yield f"the quantised layers: those of {quantisation.get('quant_method')} run their own code, one by one"
    if left_out := [kernel for kernel in (*_HEAVY, "unpad", "replay") if kernel not in selected]:
        yield f"what is not selected: {', '.join(left_out)}"


def _explain(error: Exception) -> str:
    if "trust_remote_code" in str(error):
        return "it ships Python files of its own; read them, then add --trust-remote-code to let them run"
    return str(error).strip().partition("\n")[0] or type(error).__name__
