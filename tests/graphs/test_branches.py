"""A loop that does more only after some layers has runs between those."""

import runpy
import sys

import peft
import pytest
from transformers import AutoModelForImageTextToText

from liger_autopatch.graphs import branches
from tests.batch.conftest import quick_attention  # noqa: F401
from tests.batch.harness import KERNELS, step, trainers_loss
from tests.graphs.harness import assert_like_eager
from tests.graphs.test_runs import lengths  # noqa: F401
from tests.support.image_text import image_layouts
from tests.support.models import tiny_model

CALL = "hidden = layer(hidden, mask=self.taps)"
# Each body has the number of calls in a row from each of four layers on.
LOOPS = {
    f"{CALL}\n  if at in self.taps: kept.append(hidden)": [2, 1, 4, 4],
    f"if at in self.taps: kept.append(hidden)\n  {CALL}": [1, 4, 4, 4],
    "out = layer(hidden)\n  hidden = out\n  if extra is not None and at in range(len(extra)): len(kept)": [1, 1, 4, 4],
    f"{CALL}\n  if extra is None or not at < 2: kept.append(hidden)": [3, 2, 1, 1],
    f"{CALL}\n  if at in self.computed: kept.append(hidden)": [1] * 4,
    f"{CALL}\n  if at in extra: kept.append(hidden)": [1] * 4,
    f"{CALL}\n  if hidden is None: kept.append(hidden)": [0] * 4,
    f"{CALL}\n  if kept.append(hidden): pass": [0] * 4,
    f"{CALL}\n  if at == 9: pass\n  else: kept.append(hidden)": [0] * 4,
    f"{CALL}\n  kept.append(hidden)": [0] * 4,
    f"if at < 9:\n   {CALL}": [0] * 4,
    "out = layer(hidden)\n  last = hidden\n  hidden = out": [0] * 4,
    "hidden = layer(hidden, kept.append(hidden))": [0] * 4,
}


class Owner:
    computed = property(lambda self: [])

    def __init__(self):
        self.taps = [1]


def calls_in_a_row(path, body, body_on_disk=None):
    def layer(*_, **__):
        found.append(branches.calls_in_a_row(sys._getframe(1), 4))
        return "x"

    found, head = [], "def run(self, layers, hidden, extra, kept):\n for at, layer in enumerate(layers):\n  "
    path.write_text(head + body)
    run = runpy.run_path(str(path))["run"]
    path.write_text(head + (body_on_disk or body))
    run(Owner(), [layer] * 4, "x", [object(), object()], [])
    return found


@pytest.mark.parametrize("body", LOOPS)
def test_which_branches_are_foreseen(body, tmp_path):
    assert calls_in_a_row(tmp_path / "model.py", body) == LOOPS[body]


def test_a_file_that_has_changed_since_its_import_proves_nothing(tmp_path):
    body = f"{CALL}\n  if at < 3: kept.append(hidden)"
    assert calls_in_a_row(tmp_path / "model.py", body, body.replace("<", ">")) == [0] * 4


@pytest.mark.usefixtures("quick_attention")
@pytest.mark.parametrize("is_frozen", [True, False], ids=["lora", "trained tower"])
def test_runs_end_where_a_towers_features_are_taken_and_added(is_frozen, lengths):  # noqa: F811
    def script(own):
        found = []
        for seed, taps in enumerate([[1]] * 4 + [[2]]):
            lengths.clear()
            own.get_submodule("model.model.visual" if is_frozen else "model.visual").deepstack_visual_indexes = taps
            found.append(step(own, make_batch(model, seed=0), trainers_loss))
            seen[seed] = [*lengths]
        return found

    pytest.importorskip("transformers", minversion="5.17")
    tower, seen = {"depth": 5, "deepstack_visual_indexes": [1]}, {}
    model = tiny_model(
        "qwen3_vl", AutoModelForImageTextToText, vision_config=tower, text_config={"num_hidden_layers": 3}
    )
    model.gradient_checkpointing_enable({"use_reentrant": False})
    make_batch, trained = image_layouts(model)["right-padded"], model
    if is_frozen:
        trained = peft.get_peft_model(model, peft.LoraConfig(target_modules=["q_proj"], init_lora_weights=False))
    assert_like_eager(script, trained, None, f"{KERNELS},replay,vision")
    assert seen[3] == [2, 3, 1, 2] and 3 not in seen[4]
