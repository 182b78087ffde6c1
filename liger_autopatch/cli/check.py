"""`liger-run --check MODEL`: what each kernel would replace and what stays slow, found without weights or a GPU."""

from __future__ import annotations

import dataclasses
import difflib
import os
import sys
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, Any

import torch
import transformers
from torch import nn

from liger_autopatch import api, reporting
from liger_autopatch.cli.meta_run import run_on_meta
from liger_autopatch.compat.peft import has_lora
from liger_autopatch.config import KERNELS, Settings
from liger_autopatch.kernels.runtime import NOT_ON_GPU
from liger_autopatch.reporting import Entry

if TYPE_CHECKING:
    from peft import PeftConfig

# The fullest model of a type comes first.
_AUTO_CLASSES = (
    "AutoModelForImageTextToText",
    "AutoModelForSpeechSeq2Seq",
    "AutoModelForSeq2SeqLM",
    "AutoModelForMaskedLM",
    "AutoModelForCausalLM",
    "AutoModel",
)
_TASK_CLASSES: dict[object, str] = {  # of PEFT's tasks that have no language-modelling head
    "SEQ_CLS": "AutoModelForSequenceClassification",
    "TOKEN_CLS": "AutoModelForTokenClassification",
    "QUESTION_ANS": "AutoModelForQuestionAnswering",
    "FEATURE_EXTRACTION": "AutoModel",
}
# Whether these apply depends on the training script, or is decided only for tensors that a kernel can read.
_NEED_A_REAL_RUN = {
    "cross_entropy", "fused_logprobs", "distillation", "lora", "qk_norm_rope", "tied_embedding", "unpad", "replay",
}  # fmt: skip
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
        adapter = _load_adapter(model)
        config = _load_config(_base_of(model, adapter), trust_remote_code)
        skeleton = _build(config, trust_remote_code, _TASK_CLASSES.get(getattr(adapter, "task_type", None)))
        name = type(skeleton).__name__
        if adapter is not None:
            skeleton, name = _with_adapter(skeleton, adapter), f"{name} with a {adapter.peft_type.value} adapter"
    except Exception as error:
        print(f"liger-run: cannot check {model!r}: {_explain(error)}", file=sys.stderr)
        return 2
    entries, stopped_by = _recognise(skeleton, selected)
    print(f"{model}: {name}, transformers {transformers.__version__}")
    print(*_findings(entries, selected), sep="\n")
    slow = dict.fromkeys([*_slow_parts(entries), *_slow_settings(skeleton, adapter, entries, selected)])
    print("\nWill stay slow:", *slow or ["nothing that shows here"], sep="\n  ")
    if stopped_by:
        print(f"\nThe forward pass needs real values ({_explain(stopped_by)}).")
        print("Its parts were checked one by one, but the loss and fusions may be missing above.")
    return 0


def _load_adapter(model: str) -> PeftConfig | None:
    """The configuration of a PEFT adapter, if that is what the folder or Hub id holds."""
    is_hub_id = not os.path.exists(model) and model.count("/") == 1 and not model.startswith((".", "/", "~"))
    if not (os.path.isdir(model) or is_hub_id) or transformers.utils.find_adapter_config_file(model) is None:
        return None
    if not transformers.utils.is_peft_available():
        raise ValueError("it is a PEFT adapter, and peft is not installed")
    from peft import PeftConfig

    return PeftConfig.from_pretrained(model)


def _base_of(model: str, adapter: PeftConfig | None) -> str:
    if adapter is None or os.path.exists(os.path.join(model, "config.json")):
        return model
    base = adapter.base_model_name_or_path
    if not base or (base.startswith((".", "/", "~")) and not os.path.exists(base)):
        where = f"its base model {base!r} is not there" if base else "it names no base model"
        raise ValueError(f"{where}; correct base_model_name_or_path in adapter_config.json")
    return str(base)


def _with_adapter(skeleton: Any, adapter: PeftConfig) -> nn.Module:
    from peft import get_peft_model

    adapter.inference_mode = False
    if hasattr(adapter, "init_lora_weights"):  # some ways to start read the base's weights
        adapter.init_lora_weights = True
    with torch.device("meta"):
        return get_peft_model(skeleton, adapter).get_base_model()


def _load_config(model: str, trust_remote_code: bool) -> Any:
    if not os.path.exists(model):
        if model in transformers.CONFIG_MAPPING:
            return transformers.AutoConfig.for_model(model)
        if model.startswith((".", "/", "~")) or model.count("/") > 1:
            raise ValueError("there is no such folder")
        if "/" not in model:
            close = difflib.get_close_matches(model.lower(), transformers.CONFIG_MAPPING.keys(), n=1)
            hint = f"did you mean {close[0]!r}?" if close else "a Hub id has the form OWNER/NAME"
            raise ValueError(f"it is neither a model type nor a folder; {hint}")
    elif os.path.isdir(model) and not os.path.exists(os.path.join(model, "config.json")):
        raise ValueError("the folder has no config.json or adapter_config.json")
    return transformers.AutoConfig.from_pretrained(model, trust_remote_code=trust_remote_code)


def _build(config: Any, trust_remote_code: bool, task_class: str | None = None) -> Any:
    options = {"dtype": torch.bfloat16, "attn_implementation": "eager"}
    remote = getattr(config, "auto_map", {}) if trust_remote_code else {}
    named = getattr(transformers, (config.architectures or [""])[0], None)
    with torch.device("meta"):
        if task_class is not None:
            return getattr(transformers, task_class).from_config(config, trust_remote_code=trust_remote_code, **options)
        if not remote and isinstance(config, getattr(named, "config_class", ())):
            return named._from_config(config, **options)  # type: ignore[union-attr]
        for name in [name for name in _AUTO_CLASSES if name in remote] or _AUTO_CLASSES:
            auto_class = getattr(transformers, name)
            if name in remote or type(config) in auto_class._model_mapping:
                return auto_class.from_config(config, trust_remote_code=trust_remote_code, **options)
    raise ValueError(f"transformers has no model class for a {type(config).__name__}")


def _recognise(skeleton: Any, kernels: frozenset[str]) -> tuple[list[Entry], Exception | None]:
    """`apply` surveys every part, vision towers too. The forward pass adds the loss, the fusions and real arguments."""
    reporting.reset()
    try:
        surveyed = api.apply(skeleton, kernels).symbols
        reporting.settings = Settings(log="quiet")  # no kernel can run here, which strict mode must not mind
        stopped_by = run_on_meta(skeleton)
        entries = dict.fromkeys([*surveyed, *api.report().symbols])
        return [dataclasses.replace(entry) for entry in entries if entry.kernel in kernels], stopped_by
    finally:
        api.deactivate()
        reporting.reset()  # or the process would end by warning that a model ran and no kernel did


def _findings(entries: list[Entry], selected: frozenset[str]) -> Iterator[str]:
    width = max(map(len, KERNELS))
    replaced, left = [], []
    for entry in sorted(entries, key=lambda entry: (list(KERNELS).index(entry.kernel), entry.name)):
        # A class can be in both lists, since its instances may be configured differently.
        reasons = entry.reason.split(" | ") if entry.reason else []
        start = f"  {entry.kernel:<{width}}  {entry.name}: "
        if entry.formula and (not reasons or NOT_ON_GPU in reasons):
            replaced.append(start + entry.formula)
        left += [start + reason for reason in reasons if reason != NOT_ON_GPU]
    for title, lines in (("Would be replaced", replaced), ("Left as it is", left)):
        if lines:
            yield f"\n{title}:"
            yield from dict.fromkeys(lines)
    rest = selected - {entry.kernel for entry in entries}
    for title, names in (
        ("Nothing found for", rest - _NEED_A_REAL_RUN),
        ("Decided at run time", rest & _NEED_A_REAL_RUN),
    ):
        if names:
            yield f"\n{title}: {', '.join(name for name in KERNELS if name in names)}"


def _slow_parts(entries: list[Entry]) -> Iterator[str]:
    for entry in entries:
        reasons = [reason for reason in (entry.reason or "").split(" | ") if reason not in ("", NOT_ON_GPU)]
        if entry.kernel in _HEAVY and reasons and dataclasses.replace(entry, reason=reasons[0]).has_fallen_back:
            yield f"{_HEAVY[entry.kernel]}, in {entry.name}: {reasons[0]}"


def _slow_settings(
    skeleton: nn.Module, adapter: PeftConfig | None, entries: list[Entry], selected: frozenset[str]
) -> Iterator[str]:
    if "unpad" in selected and any(entry.kernel == "attention" and not entry.formula for entry in entries):
        yield "padded batches: padding is not skipped there"
    if adapter is not None and not any(has_lora(module) for module in skeleton.modules()):
        yield f"the adapter: {adapter.peft_type.value} has no kernel, so it runs PEFT's own code"
    quantisation = getattr(skeleton.config, "quantization_config", None)
    if isinstance(quantisation, dict) and not quantisation.get("load_in_4bit"):
        yield f"the quantised layers: those of {quantisation.get('quant_method')} run their own code, one by one"
    if left_out := [kernel for kernel in (*_HEAVY, "unpad", "replay") if kernel not in selected]:
        yield f"what is not selected: {', '.join(left_out)}"


def _explain(error: Exception) -> str:
    if "trust_remote_code" in str(error):
        return "it ships Python files of its own; read them, then add --trust-remote-code to let them run"
    return str(error).strip().partition("\n")[0] or type(error).__name__
