"""A model without weights, from a model type, or from the folder or Hub id of a model or a PEFT adapter."""

from __future__ import annotations

import difflib
import os
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
import transformers
from torch import nn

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
_TASK_CLASSES: dict[object, str] = {  # These tasks of PEFT's have no language-modelling head.
    "SEQ_CLS": "AutoModelForSequenceClassification",
    "TOKEN_CLS": "AutoModelForTokenClassification",
    "QUESTION_ANS": "AutoModelForQuestionAnswering",
    "FEATURE_EXTRACTION": "AutoModel",
}


class Skeleton(NamedTuple):
    model: nn.Module
    title: str
    adapter: PeftConfig | None


def load(name: str, trust_remote_code: bool) -> Skeleton:
    adapter = _load_adapter(name)
    config = _load_config(_base_of(name, adapter), trust_remote_code)
    model = _build(config, trust_remote_code, _TASK_CLASSES.get(getattr(adapter, "task_type", None)))
    if adapter is None:
        return Skeleton(model, type(model).__name__, None)
    title = f"{type(model).__name__} with a {adapter.peft_type.value} adapter"
    return Skeleton(_with_adapter(model, adapter), title, adapter)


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


def _with_adapter(model: Any, adapter: PeftConfig) -> nn.Module:
    from peft import get_peft_model

    adapter.inference_mode = False
    if hasattr(adapter, "init_lora_weights"):  # Other initialisations read the base model's weights.
        adapter.init_lora_weights = True
    with torch.device("meta"):
        return get_peft_model(model, adapter).get_base_model()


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


def _build(config: Any, trust_remote_code: bool, task_class: str | None) -> Any:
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
