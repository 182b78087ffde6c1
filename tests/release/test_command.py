"""The release's `liger-run` options and environment variables still work."""

import json
import re
import sys

import pytest

from tests.release.test_interface import ALIASES, KERNELS
from tests.support.processes import LIGER_RUN, output_of, run, write_files

OPTIONS = (
    "-k --kernels --report --strict --verify --compare --steps --check --trust-remote-code --doctor --list --version"
)
SHOW_VARIABLES = "import json, os; print(json.dumps({k: v for k, v in os.environ.items() if k.startswith('LIGER_')}))"
JOB = """
    import torch
    from tests.support.models import tiny_batch, tiny_model

    model = tiny_model("llama")
    model(**tiny_batch(model))
    print("stepped")
    model.model.norm.double()(torch.ones(2, 64, dtype=torch.float64, device=model.device))
"""


def test_help_has_every_released_option():
    assert set(OPTIONS.split()) <= set(re.findall(r"-[\w-]+", output_of(*LIGER_RUN, "--help")))


def test_list_and_version_print_what_they_did():
    listed = {line.split()[0] for line in output_of(*LIGER_RUN, "--list").splitlines() if line}
    assert {*KERNELS, *ALIASES} <= listed
    assert re.fullmatch(r"liger-autopatch \d+\.\d+\S*", output_of(*LIGER_RUN, "--version"))


@pytest.mark.parametrize(
    ("options", "inherited", "expected"),
    [
        ("", {}, {"LIGER_KERNELS": "all"}),
        ("", {"LIGER_KERNELS": "rope"}, {"LIGER_KERNELS": "rope"}),
        ("-k -rope", {"LIGER_KERNELS": "rope"}, {"LIGER_KERNELS": "-rope"}),
        ("--kernels rope -k mlp", {}, {"LIGER_KERNELS": "rope,mlp"}),
        ("--strict --verify 3", {}, {"LIGER_STRICT": "1", "LIGER_VERIFY": "3"}),
    ],
)
@pytest.mark.parametrize("target", [["show.py"], ["-m", "show"], [sys.executable, "show.py"]], ids=["py", "m", "cmd"])
def test_options_reach_the_program_as_the_same_variables(tmp_path, options, inherited, expected, target):
    write_files(tmp_path, {"show.py": SHOW_VARIABLES})
    variables = json.loads(output_of(*LIGER_RUN, *options.split(), *target, cwd=tmp_path, **inherited))
    assert expected.items() <= variables.items()


def test_each_variable_has_its_effect(tmp_path):
    write_files(tmp_path, {"job.py": JOB})
    variables = {"LIGER_KERNELS": "rms_norm", "LIGER_REPORT": "r.json", "LIGER_VERIFY": 3, "LIGER_STRICT": 1}
    result = run(*LIGER_RUN, "job.py", cwd=tmp_path, LIGER_LOG="quiet", **variables)
    assert (result.returncode, result.stdout) == (1, "stepped\n"), result.stderr
    assert "float64" in result.stderr.splitlines()[-1], "strict mode refuses the fallback"
    assert "liger-autopatch: " not in result.stderr
    report = json.loads((tmp_path / "r.json").read_text("utf-8"))
    [row] = [row for row in report["symbols"] if row["kernel_calls"]]
    assert (report["selected"], row["kernel_calls"], row["verified_calls"]) == (["rms_norm"], 5, 3)


@pytest.mark.parametrize("level", ["quiet", "summary", "debug"])
def test_each_log_level_is_accepted(level):
    assert (
        json.loads(output_of(*LIGER_RUN, sys.executable, "-c", SHOW_VARIABLES, LIGER_LOG=level))["LIGER_LOG"] == level
    )
