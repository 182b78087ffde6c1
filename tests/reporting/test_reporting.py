import json
import os
import re
import signal
import sys
import threading
from pathlib import Path

import pytest
import torch

import liger_autopatch as la
from liger_autopatch import reporting
from liger_autopatch.core.dispatch import verify
from liger_autopatch.ops.norm.pattern import NormPattern
from liger_autopatch.reporting import announcing, remedies
from tests.support.activation import activate_afresh
from tests.support.blocks import GatedMLP, RMSNorm, applied, hidden, row
from tests.support.compare import kernel_calls
from tests.support.models import tiny_batch, tiny_model
from tests.support.processes import run


@pytest.fixture
def program(monkeypatch, capsys):
    """Two forward passes and the exit handler, under some variables. Returns the messages that were logged."""

    def run(kernels="rms_norm,swiglu", is_hooked=False, **variables):
        for name, value in variables.items():
            monkeypatch.setenv(name, str(value))
        activate_afresh(kernels)
        model = tiny_model("llama", hidden_act="silu" if is_hooked else "linear")  # No kernel matches the identity.
        if is_hooked:
            model.model.layers[0].mlp.act_fn.register_forward_hook(lambda *_: None)
        for _ in range(2):
            model(**tiny_batch(model))
        announcing.finish()
        return re.findall(r"(?m)^liger-autopatch.*(?:\n  .*)*", capsys.readouterr().err)

    yield run
    reporting.reset()


def test_a_short_job_that_loses_nothing_gets_one_line_at_exit(program):
    assert program("rms_norm") == ["liger-autopatch: running rms_norm"]


def test_the_summary_leaves_out_what_the_user_cannot_change(program):
    assert program() == ["liger-autopatch: running rms_norm"]
    assert remedies.NO_KERNEL in str(la.report())


def test_the_summary_says_what_is_missed_and_where_to_read_more(program, tmp_path):
    (summary,) = program(is_hooked=True)
    running, missed, remedy, more = summary.splitlines()
    assert running == "liger-autopatch: running rms_norm, swiglu"
    assert missed.startswith("  LlamaMLP misses swiglu (in part): no match")
    assert (remedy, more) == (
        "    remedy: remove the hook when it is not needed",
        "  LIGER_REPORT=FILE lists every reason",
    )
    path = tmp_path / "report.json"
    assert program(is_hooked=True, LIGER_REPORT=path)[0].endswith(f"every reason is in {path}")


def test_later_reasons_are_kept_but_not_those_that_differ_in_a_number():
    entry, words = reporting.Entry("module", "Name", "rope"), list("abcdefghij")
    for reason in [*words, "it has 3 rows", "it has 45 rows", *words]:
        entry.note(reason)
    assert entry.reason.split(" | ") == [*words, "it has 3 rows"]
    assert [tally.calls for tally in entry.by_reason] == [2] * 11


def test_an_exception_is_kept_apart_from_the_reason(monkeypatch):
    monkeypatch.setattr(NormPattern, "recognise", lambda *args: {}["unforeseen"])
    applied(RMSNorm())(hidden())
    entry = row("RMSNorm", "rms_norm")
    assert (entry.reason, entry.error) == ("recognition cannot follow its code", "KeyError: 'unforeseen'")


def test_no_reason_in_the_source_holds_an_exception():
    files = [path for path in Path(la.__file__).parent.rglob("*.py") if path.parent.name != "cli"]
    calls = re.compile(r"(note|count_stock|_refuse|Declined|Mismatch|Unsupported|Abort)\(.*\{(type\()?error")
    assert not [path.name for path in files if calls.search(path.read_text("utf-8"))]


@pytest.mark.parametrize(("family", "is_named"), [("bloom", True), ("gpt_neo", True), ("llama", False)])
def test_attention_that_no_dispatcher_reaches_is_named(family, is_named):
    model = tiny_model(family)
    activate_afresh("attention")
    model(**tiny_batch(model))
    assert ("written in the module's own forward" in str(la.report())) == is_named


class ValueHead(torch.nn.Linear):
    pass


def discounted(rewards):
    total = 0
    for at in range(rewards.shape[1]):
        total = 0.9 * total + rewards[:, at]
    return total


def test_a_loop_of_the_scripts_own_is_no_scan():
    model = tiny_model("llama")
    model.value_head = ValueHead(4, 1)
    activate_afresh("rms_norm,ssm_scan")
    discounted(model(**tiny_batch(model)).logits)
    assert {entry.kernel for entry in la.report().symbols} == {"rms_norm"}


@pytest.mark.parametrize("has_labels", [False, True])
def test_a_head_with_its_own_forward_is_named(has_labels):
    class ScaledHead(torch.nn.Linear):
        def forward(self, x):
            return torch.nn.functional.linear(x, self.weight) / 2

    model = tiny_model("llama")
    model.lm_head.__class__, batch = ScaledHead, tiny_batch(model)
    activate_afresh("flce,fused_logprobs")
    model(batch["input_ids"], labels=batch["labels"] if has_labels else None)
    assert "its head, a ScaledHead, did not run nn.Linear's forward" in str(la.report())
    (built,) = la.report().full_logits
    assert built.line.startswith(__file__) and "plain nn.Linear" in built.advice


def test_an_mlp_whose_modules_all_have_hooks_is_named():
    mlp = GatedMLP()
    for module in mlp.modules():
        module.register_forward_pre_hook(lambda *_: None)
    applied(mlp)(hidden())
    assert "its activation has a hook" in row("GatedMLP", "swiglu").reason


def test_verification_ends_with_a_verdict(program, monkeypatch):
    *_, verdict = program("rms_norm,rope", LIGER_VERIFY=3)
    assert verdict.splitlines()[:2] == [
        "liger-autopatch: verification passed: 6 call(s) checked",
        "  by kernel: rms_norm 3, rope 3",
    ]
    assert re.search(r"the largest error is \d.\de-0\d, in \w+ \(", verdict)
    monkeypatch.setattr(verify, "relative_errors", lambda *compared: (0.5, 0.0))
    *_, verdict = program("rms_norm", LIGER_VERIFY=3)
    assert "FAILED for LlamaRMSNorm (rms_norm): 1 call(s)" in verdict and "error is 5.0e-01" in verdict
    assert "checked nothing" in program("swiglu", LIGER_VERIFY=3)[-1]


def test_a_call_that_could_not_be_verified_is_not_counted(program, monkeypatch):
    compare, calls = verify._compare, []

    def tight(*arguments):
        calls.append(None)
        if len(calls) > 1:
            raise torch.OutOfMemoryError
        compare(*arguments)

    monkeypatch.setattr(verify, "_compare", tight)
    summary, verdict = program("rms_norm", LIGER_VERIFY=3)
    assert summary == "liger-autopatch: running rms_norm"
    assert "1 call(s) checked" in verdict and "some calls could not be checked: rms_norm" in verdict


def test_the_verdicts_counts_add_up_and_name_every_kernel_that_ran(program):
    *_, verdict = program("all", LIGER_VERIFY=1)
    total = int(re.search(r"passed: (\d+) call", verdict)[1])
    lists = dict(line.strip().split(": ") for line in verdict.replace("\n    ", " ").splitlines()[1:-1])
    counts = dict(item.split() for item in lists.pop("by kernel").split(", "))
    assert total == sum(map(int, counts.values())) == sum(entry.verified_calls for entry in la.report().symbols)
    named = [*counts, *(name for names in lists.values() for name in names.split(", "))]
    assert len(named) == len(set(named)) and set(named) >= set(kernel_calls(la.report()))


def test_a_model_that_ran_no_kernel_gets_one_warning_with_the_reason(program):
    (line,) = program("swiglu")
    assert "a model ran, but no kernel did: no match" in line and "(remedy: " in line


@pytest.mark.parametrize("kernels", ["rms_norm", "swiglu"])
@pytest.mark.parametrize("variables", [{"LIGER_LOG": "quiet"}, {"RANK": 1}], ids=["quiet", "another rank"])
def test_silence(program, kernels, variables):
    assert program(kernels, **variables) == []


def test_debug_gives_each_decision(program):
    text = "\n".join(program(LIGER_LOG="debug"))
    assert "LlamaRMSNorm is rms_norm(weight)" in text and "LlamaMLP runs stock code for swiglu: no match" in text


def test_the_json_report(program, tmp_path):
    program(LIGER_REPORT=tmp_path / "report.json")
    written = json.loads((tmp_path / "report.json").read_text())
    assert written == la.report().as_dict()
    assert (written["version"], written["selected"]) == (1, ["rms_norm", "swiglu"])
    rows = {row["name"]: (row["kernel"], row["kernel_calls"], row["stock_calls"]) for row in written["symbols"]}
    assert rows == {"LlamaRMSNorm": ("rms_norm", 10, 0), "LlamaMLP": ("swiglu", 0, 4)}


KILLED = """
import os, signal, liger_autopatch as la
from tests.support.blocks import RMSNorm, applied, hidden
applied(RMSNorm())(hidden())
os.kill(os.getpid(), signal.SIGKILL)
"""


def test_a_job_that_is_killed_leaves_its_report(tmp_path):
    result = run(sys.executable, "-c", KILLED, LIGER_REPORT=str(tmp_path / "report.json"))
    assert result.returncode == -signal.SIGKILL, result.stderr
    assert json.loads((tmp_path / "report.json").read_text())["symbols"][0]["kernel_calls"] == 1


def test_the_file_is_replaced_whole_at_growing_intervals(monkeypatch, tmp_path):
    (path := tmp_path / "link.json").symlink_to(target := tmp_path / "report.json")
    target.touch(0o640)
    monkeypatch.setenv("LIGER_REPORT", str(path))
    norm, written, clock = applied(RMSNorm()), [], iter([0, 0.5, 1, 2, 3, 1000, 1001])
    monkeypatch.setattr(announcing, "time", type("Clock", (), {"monotonic": lambda: next(clock)}))
    with target.open() as reader:
        for _ in range(7):
            norm(hidden())
            written.append(json.loads(path.read_text())["symbols"][0]["kernel_calls"])
        assert not reader.read()  # the file that it opened was never written to
    reporting.reset()
    assert written == [1, 1, 3, 3, 5, 6, 6]
    assert path.is_symlink() and target.stat().st_mode & 0o777 == 0o640 and len(list(tmp_path.iterdir())) == 2


def test_a_pipe_gets_the_report_once(program, tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    texts = []
    reader = threading.Thread(target=lambda: texts.append(pipe.read_text()), daemon=True)
    reader.start()
    program(LIGER_REPORT=pipe)
    reader.join(10)
    assert json.loads(texts[0]) == la.report().as_dict() and pipe.is_fifo()


def test_other_ranks_write_files_of_their_own(program, tmp_path):
    program(LIGER_REPORT=tmp_path / "report.json", RANK=3)
    assert [path.name for path in tmp_path.iterdir()] == ["report.rank3.json"]


def test_a_process_that_ran_no_model_writes_nothing(monkeypatch, tmp_path, capsys):
    monkeypatch.setenv("LIGER_REPORT", str(tmp_path / "report.json"))
    activate_afresh()
    announcing.finish()
    assert not list(tmp_path.iterdir()) and not capsys.readouterr().err


def test_an_unwritable_path_is_refused_before_anything_is_patched(monkeypatch, tmp_path):
    monkeypatch.setenv("LIGER_REPORT", str(tmp_path / "missing" / "report.json"))
    with pytest.raises(ValueError, match="LIGER_REPORT: cannot write"):
        la.activate()
    monkeypatch.delenv("LIGER_REPORT")
    la.apply_liger_kernel("gpt2")
    reporting.reset()
    model = tiny_model("llama")
    model(**tiny_batch(model))
    assert not la.report().symbols


def test_a_report_whose_folder_has_gone_is_printed(monkeypatch, tmp_path, capsys):
    (folder := tmp_path / "run").mkdir()
    monkeypatch.setenv("LIGER_REPORT", str(folder / "report.json"))
    applied(RMSNorm())(hidden())
    (folder / "report.json").unlink()
    folder.rmdir()
    announcing.finish()
    reporting.reset()
    assert '"kernel_calls": 1' in capsys.readouterr().err


def test_the_table(program):
    program()
    header, *rows = str(la.report()).splitlines()
    assert header.split()[:2] == ["name", "kernel"]
    at = next(at for at, row in enumerate(rows) if row.startswith("LlamaMLP"))
    assert rows.pop(at + 1).startswith("    4 x no match") and rows.pop(at + 1).startswith("      remedy: ")
    assert sorted(row.split()[:4] for row in rows) == [
        ["LlamaMLP", "swiglu", "0", "4"],
        ["LlamaRMSNorm", "rms_norm", "10", "0"],
    ]
