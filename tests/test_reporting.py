import json

import pytest

import liger_autopatch as la
from liger_autopatch import reporting
from tests.patterns.blocks import RMSNorm, applied, hidden
from tests.support.activation import activate_afresh
from tests.support.models import tiny_batch, tiny_model
from tests.unpad.harness import padded, small, step


@pytest.fixture
def program(monkeypatch, capsys):
    """Two forward passes and the exit handler, under some variables. Returns the lines that were logged."""

    def run(kernels="rms_norm,swiglu", **variables):
        for name, value in variables.items():
            monkeypatch.setenv(name, str(value))
        activate_afresh(kernels)
        model = tiny_model("llama", hidden_act="mish")
        for _ in range(2):
            model(**tiny_batch(model))
        reporting._finish()
        return [line for line in capsys.readouterr().err.splitlines() if line.startswith("liger-autopatch")]

    yield run
    reporting.reset()


def test_the_default_is_one_line_once_kernels_run(program):
    assert program() == ["liger-autopatch: running rms_norm"]


def test_the_summary_is_given_again_with_the_share_of_tokens_skipped(capsys):
    model = small()
    activate_afresh("attention,unpad")
    for _ in range(4):
        step(model, padded())
    share = "33% of tokens skipped as padding, and skipped positions hold zeros"
    lines = [line for line in capsys.readouterr().err.splitlines() if line.startswith("liger-autopatch")]
    assert lines == ["liger-autopatch: running attention", f"liger-autopatch: running attention, unpad; {share}"]
    assert share in str(la.report())


def test_a_model_that_ran_no_kernel_gets_one_warning_with_the_reason(program):
    (line,) = program("swiglu")
    assert "a model ran, but no kernel did: no match" in line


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


def test_other_ranks_write_files_of_their_own(program, tmp_path):
    program(LIGER_REPORT=tmp_path / "report.json", RANK=3)
    assert [path.name for path in tmp_path.iterdir()] == ["report.rank3.json"]


def test_a_process_that_ran_no_model_writes_nothing(monkeypatch, tmp_path, capsys):
    monkeypatch.setenv("LIGER_REPORT", str(tmp_path / "report.json"))
    activate_afresh()
    reporting._finish()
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
    folder.rmdir()
    reporting._finish()
    reporting.reset()
    assert '"kernel_calls": 1' in capsys.readouterr().err


def test_the_table(program):
    program()
    header, *rows = str(la.report()).splitlines()
    assert header.split()[:2] == ["symbol", "kernel"]
    assert sorted(row.split()[:4] for row in rows) == [
        ["LlamaMLP", "swiglu", "0", "4"],
        ["LlamaRMSNorm", "rms_norm", "10", "0"],
    ]
