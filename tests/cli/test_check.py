import json
import re

import pytest

import liger_autopatch as la
from liger_autopatch.cli.check import check
from liger_autopatch.config import KERNELS
from tests.batch.harness import padded
from tests.support.activation import activate_afresh
from tests.support.configs import tiny_config
from tests.support.models import tiny_model

REMOTE_CODE = """
import pathlib

import torch
from transformers import PretrainedConfig, PreTrainedModel

pathlib.Path({marker!r}).touch()


class ToyConfig(PretrainedConfig):
    model_type = "toy"


class ToyRMSNorm(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.weight, self.eps = torch.nn.Parameter(torch.ones(32)), 1e-6

    def forward(self, x):
        wide = x.float()
        return self.weight * (wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + self.eps)).to(x.dtype)


class ClampedRMSNorm(ToyRMSNorm):
    def forward(self, x):
        wide = x.float().clamp(-1000, 1000)
        return self.weight * (wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + self.eps)).to(x.dtype)


class ToyModel(PreTrainedModel):
    config_class = ToyConfig

    def __init__(self, config):
        super().__init__(config)
        self.embedding, self.plain, self.clamped = torch.nn.Embedding(8, 32), ToyRMSNorm(), ClampedRMSNorm()

    def forward(self, input_ids):
        hidden = self.embedding(input_ids)
        return self.clamped(self.plain(hidden[input_ids > 0]))
"""


@pytest.fixture
def findings(capsys):
    """Runs a check that must succeed, and returns the text of its two lists."""

    def run(model, kernels=KERNELS, **options):
        assert check(str(model), kernels, **options) == 0
        sections = dict(part.partition(":")[::2] for part in capsys.readouterr().out.split("\n\n"))
        return sections.get("Would be replaced", ""), sections.get("Left as it is", "")

    return run


def listed(section):
    return set(re.findall(r"^  (\w+) +(\w+): \S", section, re.MULTILINE))


@pytest.fixture
def remote_folder(tmp_path, monkeypatch):
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "modules"))
    folder = tmp_path / "toy"
    folder.mkdir()
    (folder / "modeling_toy.py").write_text(REMOTE_CODE.format(marker=str(tmp_path / "ran")))
    classes = {"AutoConfig": "modeling_toy.ToyConfig", "AutoModel": "modeling_toy.ToyModel"}
    (folder / "config.json").write_text(json.dumps({"model_type": "toy", "auto_map": classes}))
    return folder


def test_a_type_is_checked_at_its_full_default_size(findings):
    replaced, _ = findings("llama")
    assert listed(replaced) >= {
        ("rms_norm", "LlamaRMSNorm"),
        ("rope", "apply_rotary_pos_emb"),
        ("swiglu", "LlamaMLP"),
        ("fused_linear_cross_entropy", "LlamaForCausalLM"),
    }


def test_a_folder_needs_no_weights_and_its_own_configuration_counts(findings, tmp_path):
    tiny_config("llama", hidden_act="gelu_pytorch_tanh").save_pretrained(tmp_path)
    replaced, _ = findings(tmp_path)
    assert ("geglu", "LlamaMLP") in listed(replaced) and ("swiglu", "LlamaMLP") not in listed(replaced)


def test_the_saved_task_head_is_the_one_checked(findings, tmp_path):
    tiny_config("llama", architectures=["LlamaForTokenClassification"]).save_pretrained(tmp_path)
    replaced, _ = findings(tmp_path)
    assert "LlamaRMSNorm" in replaced and "LlamaForCausalLM" not in replaced


def test_only_selected_kernels_are_listed(findings):
    replaced, _ = findings("llama", {"rope"})
    assert listed(replaced) == {("rope", "apply_rotary_pos_emb")}


def test_a_vision_tower_is_checked_without_an_image(findings, tmp_path):
    tiny_config("mistral3").save_pretrained(tmp_path)
    replaced, _ = findings(tmp_path)
    assert {"PixtralRMSNorm", "PixtralMLP", "MistralRMSNorm"} <= {name for _, name in listed(replaced)}


def test_remote_code_is_not_run_unless_trusted(remote_folder, capsys):
    assert check(str(remote_folder), KERNELS) == 2
    assert "--trust-remote-code" in capsys.readouterr().err
    assert not (remote_folder.parent / "ran").exists()


def test_a_lookalike_is_left_with_a_reason_even_past_code_that_needs_values(findings, remote_folder):
    replaced, left = findings(remote_folder, trust_remote_code=True)
    assert listed(replaced) == {("rms_norm", "ToyRMSNorm")}
    assert ("rms_norm", "ClampedRMSNorm") in listed(left)


def test_a_check_is_no_training_run(findings, monkeypatch):
    monkeypatch.setenv("LIGER_STRICT", "1")
    replaced, _ = findings("llama")
    assert "LlamaForCausalLM" in replaced
    assert not la.report().symbols


@pytest.mark.parametrize(
    ("name", "message"),
    [("lama", "did you mean 'llama'?"), ("./missing", "no such folder"), (".", "no config.json")],
)
def test_a_bad_name_is_explained(name, message, capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert check(name, KERNELS) == 2
    assert message in capsys.readouterr().err


def test_a_broken_configuration_is_explained(tmp_path, capsys):
    (tmp_path / "config.json").write_text("{")
    assert check(str(tmp_path), KERNELS) == 2
    assert "JSON" in capsys.readouterr().err


def test_attention_is_listed_with_its_formula(findings, tmp_path):
    tiny_config("gpt_oss").save_pretrained(tmp_path / "sinks")
    assert "eager_attention_forward: attention(scale 0.25, sinks)" in findings(tmp_path / "sinks", ["attention"])[0]
    tiny_config("t5").save_pretrained(tmp_path / "bias")
    assert "attention(scale 1, bias)" in findings(tmp_path / "bias", ["attention"])[0]


@pytest.fixture
def slow_parts(capsys):
    def run(model, kernels=KERNELS):
        assert check(str(model), kernels) == 0
        return capsys.readouterr().out.partition("Will stay slow:\n")[2].partition("\nYour script's hooks")[0]

    return run


def test_what_will_stay_slow(slow_parts):
    assert slow_parts("llama").strip() == "nothing that shows here"
    assert "what is not selected: attention" in slow_parts("llama", set(KERNELS) - {"attention"})
    assert "attention, in BloomAttention: it is written in" in slow_parts("bloom")
    assert "the scan, in RecurrentGemmaRglru: it loops" in slow_parts("recurrent_gemma")
    assert "the scan, in rwkv_linear_attention_cpu: it loops" in slow_parts("rwkv")
    assert "it loops" not in slow_parts("qwen3_next")


def test_every_kernel_is_in_some_list(capsys):
    check("llama", KERNELS)
    assert set(KERNELS) <= set(re.findall(r"\w+", capsys.readouterr().out))


@pytest.fixture
def forecast(capsys, tmp_path):
    def run(family, kernels=KERNELS, **settings):
        tiny_config(family, **settings).save_pretrained(tmp_path)
        assert check(str(tmp_path), kernels) == 0
        return capsys.readouterr().out.partition("Padding and replay:\n")[2].partition("\n\n")[0]

    return run


@pytest.mark.parametrize("family", ["llama", "gpt2", "mixtral", "qwen3_next", "bloom"])
def test_the_forecast_for_padding_is_what_a_job_gets(forecast, family):
    said = forecast(family)
    model = tiny_model(family, use_cache=False)
    activate_afresh("attention,unpad")
    loss = model(**padded()).loss
    is_skipped = any(entry.uncomputed_tokens for entry in la.report().symbols)
    assert loss.isfinite() and is_skipped == (family != "bloom")
    assert ("padding would be skipped under Trainer" if is_skipped else "padding would be kept") in said


def test_the_forecast_for_replay_counts_layers_and_gives_reasons(forecast):
    assert "2 x LlamaDecoderLayer would be replayed" in forecast("llama")
    assert "2 x MixtralDecoderLayer would be replayed" in forecast("mixtral")
    assert re.search(r"2 x BloomBlock would not be replayed: \w", forecast("bloom"))


def test_the_forecast_for_a_model_that_takes_use_cache_among_its_keywords(forecast):
    assert "Qwen3VLTextDecoderLayer would be replayed" in forecast("qwen3_vl")


def test_the_forecast_follows_the_selection(forecast):
    assert not forecast("llama", {"rope"})
    assert forecast("llama", {"unpad"}) == "  unpad   padding would be kept: it needs attention to be selected too"
    assert "unpad" not in forecast("llama", {"replay"})


def test_the_forecast_is_open_where_no_layer_is_reached(forecast):
    assert forecast("vit").count("not known") == 2


def test_the_forecast_for_padding_is_open_where_the_encoder_takes_audio(forecast):
    assert "unpad   not known" in forecast("whisper")


def test_the_forecast_with_an_adapter(adapter, capsys):
    assert check(str(adapter(target_modules="all-linear")), KERNELS) == 0
    assert re.search("padding would be skipped under.*\n.*would be replayed", capsys.readouterr().out)


@pytest.fixture
def adapter(tmp_path):
    """Saves an adapter's configuration, beside its base model's."""
    peft = pytest.importorskip("peft")
    tiny_config("llama").save_pretrained(tmp_path / "base")

    def save(kind="LoraConfig", base=str(tmp_path / "base"), task="CAUSAL_LM", **options):
        getattr(peft, kind)(base_model_name_or_path=base, task_type=task, **options).save_pretrained(tmp_path)
        return tmp_path

    return save


@pytest.mark.parametrize("start", [True, "pissa"])
def test_an_adapters_folder(adapter, findings, slow_parts, start):
    folder = adapter(target_modules="all-linear", lora_dropout=0.1, init_lora_weights=start)
    replaced, _ = findings(folder)
    assert re.search(r"lora +Linear: base\(x\) \+ scale \* B\(A\(dropout", replaced) and "LlamaMLP" in replaced
    assert "nothing that shows" in slow_parts(folder)


def test_an_adapter_for_classification(adapter, capsys):
    assert check(str(adapter(task="SEQ_CLS")), KERNELS) == 0
    assert "LlamaForSequenceClassification with a LORA adapter" in capsys.readouterr().out


def test_adapters_that_will_stay_slow(adapter, slow_parts):
    assert "the adapter, in Linear: no match" in slow_parts(adapter(use_dora=True))
    assert "IA3 has no kernel" in slow_parts(adapter("IA3Config"))


@pytest.mark.parametrize(("base", "message"), [(None, "names no base model"), ("/gone", "'/gone' is not there")])
def test_an_adapter_without_its_base(adapter, base, message, capsys):
    assert check(str(adapter(base=base)), KERNELS) == 2
    assert message in capsys.readouterr().err
