"""The LoRA recipes of LLaMA-Factory and ms-swift, from their own commands. `make test-recipes` installs and runs them.

They run on the CPU, with a tiny model and a few examples in local files. A batch has several rows, and so padding.
"""

import json
import os
import random
from pathlib import Path

import pytest
import tokenizers
import torch
import transformers

from tests.integrations.features import RECIPES, assert_as_in_the_table
from tests.integrations.runs import BODY, TOLERANCE, Comparison
from tests.support.processes import REPOSITORY, run

pytestmark = pytest.mark.slow
ENVIRONMENTS = Path(os.environ.get("RECIPES_DIR", REPOSITORY / ".venv-recipes")).resolve()
OFFLINE_ON_CPU = {"HF_HUB_OFFLINE": 1, "USE_HF": 1, "CUDA_VISIBLE_DEVICES": "", "TRITON_INTERPRET": 1}
STEPS, ROWS = 4, 3
# The learning rate is high, so that a wrong gradient shows in the next loss.
SHORT_RUN = {
    "max_steps": STEPS, "per_device_train_batch_size": ROWS, "gradient_accumulation_steps": 2, "learning_rate": 3e-3,
    "logging_steps": 1, "save_steps": STEPS, "report_to": "none", "use_cpu": True,
}  # fmt: skip


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    """A folder with a model and a data set."""
    folder, draw = tmp_path_factory.mktemp("recipes"), random.Random(0)
    letters = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    tokenizer = transformers.Qwen2Tokenizer(vocab={letter: at for at, letter in enumerate(letters)}, merges=[])
    tokenizer.add_special_tokens({"eos_token": "<|im_end|>", "additional_special_tokens": ["<|im_start|>"]})
    tokenizer.save_pretrained(folder / "model")
    sizes = {
        "hidden_size": 32,
        "intermediate_size": 48,
        "head_dim": 16,
        "num_attention_heads": 2,
        "num_key_value_heads": 1,
    }
    config = transformers.Qwen3Config(**sizes, num_hidden_layers=2, vocab_size=len(tokenizer), initializer_range=0.2)
    torch.manual_seed(0)
    transformers.Qwen3ForCausalLM(config).save_pretrained(folder / "model")

    def text():
        return "".join(draw.choices("abcdef ", k=draw.choice((2, 5, 25)))) + "."

    examples = [{"instruction": text(), "input": "", "output": text()} for _ in range(2 * STEPS * ROWS)]
    (folder / "examples.json").write_text(json.dumps(examples))
    (folder / "dataset_info.json").write_text(json.dumps({"examples": {"file_name": "examples.json"}}))
    return folder


def llamafactory(files, output, is_exact):
    recipe = {
        "model_name_or_path": str(files / "model"), "stage": "sft", "do_train": True, "finetuning_type": "lora",
        "lora_rank": 8, "lora_target": "all", "dataset_dir": str(files), "dataset": "examples",
        "template": "qwen3_nothink", "lr_scheduler_type": "cosine", "bf16": not is_exact, "output_dir": str(output),
    }  # fmt: skip
    path = output.with_suffix(".yaml")
    path.write_text("".join(f"{name}: {value}\n" for name, value in (recipe | SHORT_RUN).items()))
    return "llamafactory-cli", "train", path


def swift(files, output, is_exact):
    """Its adapters have dropout by default."""
    recipe = {
        "model": files / "model", "model_type": "qwen3", "template": "qwen3_nothinking", "check_model": False,
        "tuner_type": "lora", "lora_rank": 8, "lora_alpha": 32, "target_modules": "all-linear",
        "dataset": files / "examples.json", "torch_dtype": "bfloat16", "output_dir": output, "add_version": False,
    }  # fmt: skip
    recipe |= {"torch_dtype": "float32", "fp16": False, "lora_dropout": 0} if is_exact else {}
    return "swift", "sft", *[part for name, value in (recipe | SHORT_RUN).items() for part in (f"--{name}", value)]


def train(recipe, files, output, is_exact, **variables):
    """The logged losses and gradient norms."""
    folder, (program, *arguments) = ENVIRONMENTS / recipe.__name__ / "bin", recipe(files, output, is_exact)
    if not folder.exists() and "RECIPES_DIR" not in os.environ:
        pytest.skip("needs the environments that `make test-recipes` makes")
    variables = OFFLINE_ON_CPU | {"PATH": f"{folder}{os.pathsep}{os.environ['PATH']}", "PYTHONPATH": ""} | variables
    caches = {"HF_HOME": files / "hub", "MODELSCOPE_CACHE": files / "modelscope"}
    process = run(folder / program, *arguments, cwd=output.parent, **variables, **caches)
    assert process.returncode == 0, process.stdout[-2000:] + process.stderr[-4000:]
    history = json.loads((output / f"checkpoint-{STEPS}" / "trainer_state.json").read_text())["log_history"]
    return {name: torch.tensor([record[name] for record in history]) for name in ("loss", "grad_norm")}


@pytest.mark.parametrize("is_exact", [True, False], ids=["fp32", "bf16"])
@pytest.mark.parametrize("recipe", [llamafactory, swift])
def test_it_gives_stocks_losses_and_keeps_the_fast_path(recipe, is_exact, files, tmp_path):
    stock = train(recipe, files, tmp_path / "stock", is_exact)
    report = tmp_path / "report.json"
    ours = train(recipe, files, tmp_path / "ours", is_exact, LIGER_KERNELS="all", LIGER_REPORT=report)
    assert len(stock["loss"]) == STEPS and stock["grad_norm"].all()
    # In bf16 the two round differently, and draw other dropout masks.
    torch.testing.assert_close(ours["loss"], stock["loss"], rtol=TOLERANCE if is_exact else 2**-7, atol=0)
    if is_exact:
        torch.testing.assert_close(ours["grad_norm"], stock["grad_norm"], rtol=TOLERANCE, atol=0)
    outcome = Comparison(stock, ours, json.loads(report.read_text()), [])
    outcome.assert_ran(*BODY, "lora")
    # Only a batch whose rows are about equally long may keep its padding.
    (unpad,) = [row for row in outcome.rows("unpad") if row["tokens"]]
    too_little = sum(tally["calls"] for tally in unpad["by_reason"] if "too little padding" in tally["reason"])
    assert unpad["kernel_calls"] and unpad["stock_calls"] == too_little and "dry run" not in outcome.reasons("unpad")
    outcome.assert_skipped_padding()
    layers = outcome.report["layers"]
    assert layers and all(layer["planned_calls"] and not layer["unplanned_calls"] for layer in layers), layers


@pytest.mark.parametrize("recipe", [llamafactory, swift])
def test_its_row_in_the_table_says_what_runs(recipe, files, tmp_path):
    report, path = tmp_path / "report.json", f"{Path(__file__).parent / 'replaying'}{os.pathsep}{REPOSITORY}"
    train(recipe, files, tmp_path / "ours", True, LIGER_KERNELS="all", LIGER_REPORT=report, PYTHONPATH=path)
    assert_as_in_the_table(RECIPES[recipe.__name__], json.loads(report.read_text()))
