import sys
from pathlib import Path

import pytest
import torch
import transformers
from torch import nn

import liger_autopatch as la
from liger_autopatch import reporting
from tests.support.blocks import GatedMLP, Layer, hidden, ran, row
from tests.support.compare import DEVICE
from tests.support.models import tiny_batch, tiny_model
from tests.support.processes import write_files
from tests.support.steps import assert_step_matches_stock


def kernels_of(model):
    """Those that one forward pass runs."""
    reporting.reset()
    model(**tiny_batch(model))
    return set(ran())


def test_activate_reaches_a_model_that_is_already_built_and_deactivate_restores_it():
    model = tiny_model("llama")
    la.activate("rms_norm,rope")
    assert kernels_of(model) == {"rms_norm", "rope"}
    la.activate("swiglu")
    assert kernels_of(model) == {"swiglu"} and la.report().selected == ["swiglu"]
    with la.disabled(), la.disabled():
        assert not kernels_of(model)
    assert kernels_of(model)
    la.deactivate()
    assert not kernels_of(model)


def test_a_bad_selection_changes_nothing():
    la.activate("rope")
    with pytest.raises(ValueError, match="did you mean 'rms_norm'"):
        la.activate("rms_nrom")
    assert kernels_of(tiny_model("llama")) == {"rope"}


def test_torchs_layers_outside_a_model_stay_stock(patched):
    nn.CrossEntropyLoss()(nn.LayerNorm(64).to(DEVICE)(hidden(shape=(2, 64))), torch.tensor([0, 1], device=DEVICE))
    assert not la.report().symbols


def test_apply_changes_one_model_and_is_idempotent_and_reversible():
    model, other = tiny_model("llama"), tiny_model("llama")
    first, second = la.apply(model, "rms_norm,rope"), la.apply(model, "rms_norm,rope")
    assert first and first.as_dict() == second.as_dict()
    assert {(entry.name, entry.kernel) for entry in first.symbols} == {
        ("LlamaRMSNorm", "rms_norm"),
        ("apply_rotary_pos_emb", "rope"),
    }
    assert not kernels_of(other)
    assert kernels_of(model) == {"rms_norm", "rope"} and ran()["rope"] == model.config.num_hidden_layers
    assert not la.apply(model, "none")
    assert not kernels_of(model)


def test_undoing_apply_leaves_the_processs_own_selection():
    model = tiny_model("gpt2")
    la.activate("layer_norm")
    la.apply(model, "activation")
    assert kernels_of(model) == {"layer_norm", "activation"}
    la.apply(model, "none")
    assert kernels_of(model) == {"layer_norm"}


def test_the_report_of_apply_is_false_if_nothing_matched():
    assert not la.apply(nn.Sequential(nn.Linear(4, 4), nn.ReLU()))
    assert not la.apply(tiny_model("gpt2"), "rms_norm,rope")
    assert la.apply(Layer()) and la.apply(GatedMLP(), "swiglu")


def test_apply_refuses_what_is_not_a_model():
    with pytest.raises(TypeError, match="use apply_liger_kernel"):
        la.apply("llama")


@pytest.mark.parametrize("reentrant", [False, True])
def test_apply_holds_under_checkpointing(reentrant):
    model = tiny_model("qwen3", use_cache=False)
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    la.apply(model)
    reporting.reset()
    assert_step_matches_stock(model)
    assert ran()["qk_norm_rope"]


def test_apply_after_peft():
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(target_modules="all-linear", init_lora_weights=False, task_type="CAUSAL_LM")
    model = peft.get_peft_model(tiny_model("llama"), config)
    assert "lora" in {entry.kernel for entry in la.apply(model).symbols}
    assert_step_matches_stock(model)
    assert {"lora", "swiglu", "fused_linear_cross_entropy"} <= kernels_of(model)


def test_apply_after_accelerate_has_hooked_every_module():
    hooks = pytest.importorskip("accelerate.hooks")
    model = tiny_model("llama")
    hooks.attach_align_device_hook(model, execution_device=DEVICE)
    assert la.apply(model)
    assert {"rms_norm", "rope", "swiglu", "fused_linear_cross_entropy"} <= kernels_of(model)
    with la.disabled():
        stock = model(**tiny_batch(model)).loss
    torch.testing.assert_close(model(**tiny_batch(model)).loss, stock)


def test_one_model_type_gets_liger_kernels_defaults():
    la.apply_liger_kernel("llama", rope=False)
    assert kernels_of(tiny_model("llama")) == {"rms_norm", "swiglu", "fused_linear_cross_entropy"}
    assert not kernels_of(tiny_model("mistral"))


def test_there_is_a_function_for_every_type():
    from liger_autopatch import apply_liger_kernel_to_gemma3_text

    apply_liger_kernel_to_gemma3_text(fused_linear_cross_entropy=False, cross_entropy=True)
    assert kernels_of(tiny_model("gemma3_text")) == {"rms_norm", "rope", "geglu", "cross_entropy"}


def test_a_model_given_by_keyword_is_the_only_one_changed():
    model = tiny_model("llama")
    assert la.apply_liger_kernel_to_llama(model=model, swiglu=False)
    assert kernels_of(model) == {"rms_norm", "rope", "fused_linear_cross_entropy"}
    assert not kernels_of(tiny_model("llama"))


@pytest.mark.parametrize(
    ("model_type", "flags", "error", "message"),
    [
        ("lama", {}, ValueError, "did you mean 'llama'"),
        ("llama", {"rmsnorm": True}, TypeError, "did you mean 'rms_norm'"),
        ("llama", {"rope": "no"}, TypeError, "True or False"),
    ],
)
def test_an_unknown_type_or_flag_is_a_clear_error(model_type, flags, error, message):
    with pytest.raises(error, match=message):
        la.apply_liger_kernel(model_type, **flags)


REMOTE_MODEL = {
    "config.json": """
        {"model_type": "homemade", "vocab_size": 160, "tie_word_embeddings": false,
         "auto_map": {"AutoConfig": "homemade.Config", "AutoModelForCausalLM": "homemade.Homemade"}}
    """,
    "parts.py": """
        import torch

        class Scaler(torch.nn.Module):
            def __init__(self):
                super().__init__()
                self.gain = torch.nn.Parameter(torch.rand(64))

            def forward(self, x):
                return x / (x.square().mean(-1, keepdim=True) + 1e-5).sqrt() * self.gain
    """,
    "homemade.py": """
        import torch
        from transformers import PretrainedConfig, PreTrainedModel
        from transformers.modeling_outputs import CausalLMOutput

        from .parts import Scaler

        class Config(PretrainedConfig):
            model_type = "homemade"

        class Mixer(torch.nn.Module):
            def __init__(self):
                super().__init__()
                self.w1, self.w2 = torch.nn.Linear(64, 192), torch.nn.Linear(96, 64)

            def forward(self, x):
                value, gate = self.w1(x).chunk(2, dim=-1)
                return self.w2(value * (gate * gate.sigmoid()))

        class Homemade(PreTrainedModel):
            config_class = Config

            def __init__(self, config):
                super().__init__(config)
                self.table, self.head = torch.nn.Embedding(160, 64), torch.nn.Linear(64, 160)
                self.mixer, self.scaler = Mixer(), Scaler()

            def forward(self, input_ids, labels):
                logits = self.head(self.scaler(self.mixer(self.table(input_ids))))
                loss = torch.nn.CrossEntropyLoss()(logits[:, :-1].reshape(-1, 160), labels[:, 1:].reshape(-1))
                return CausalLMOutput(loss=loss, logits=logits)
    """,
}


@pytest.mark.parametrize("activated_first", [True, False])
def test_remote_code_goes_through_the_same_patterns(tmp_path, monkeypatch, activated_first):
    monkeypatch.setattr(transformers.dynamic_module_utils, "HF_MODULES_CACHE", str(tmp_path / "modules"))
    # Another test's remote code, earlier on the path, would hide this one's.
    monkeypatch.setattr(sys, "path", [path for path in sys.path if not Path(path, "transformers_modules").is_dir()])
    for name in [name for name in sys.modules if name.partition(".")[0] == "transformers_modules"]:
        monkeypatch.delitem(sys.modules, name)
    folder = write_files(tmp_path / "homemade", REMOTE_MODEL)
    if activated_first:
        la.activate()
    config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=True)
    model = transformers.AutoModelForCausalLM.from_config(config, trust_remote_code=True).to(DEVICE)
    if not activated_first:
        la.activate()
    assert kernels_of(model) == {"rms_norm", "swiglu", "shared_input", "fused_linear_cross_entropy"}
    assert row("Scaler", "rms_norm").module.startswith("transformers_modules.")
    assert_step_matches_stock(model)
