import torch

from liger_autopatch import kernels
from liger_autopatch.cli import doctor
from liger_autopatch.core import runtime
from tests.support.compare import DEVICE
from tests.support.processes import LIGER_RUN, run, write_files


def problems(findings):
    found = [finding for finding in findings if finding.level == "problem"]
    assert all(finding.remedy for finding in found)
    return [finding.text for finding in found]


def test_versions_are_listed():
    findings = list(doctor.versions())
    assert not problems(findings)
    assert torch.__version__.startswith({finding.subject: finding.text for finding in findings}["torch"])


def test_an_old_release_is_a_problem(monkeypatch):
    monkeypatch.setattr(doctor, "_lower_bound", lambda name: "2.100" if name == "torch" else "0")
    (problem,) = problems(doctor.versions())
    assert "is older than 2.100" in problem


def test_a_bad_setting_is_a_problem(monkeypatch):
    monkeypatch.setenv("LIGER_KERNELS", "rmsnorm")
    (problem,) = problems(doctor.settings())
    assert "did you mean 'rms_norm'" in problem


def test_an_unwritable_triton_cache_is_a_problem(monkeypatch, tmp_path):
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path / "file" / "cache"))
    assert not problems(doctor.triton_cache())
    (tmp_path / "file").touch()
    (problem,) = problems(doctor.triton_cache())
    assert "cannot write" in problem


def test_another_patcher_is_noted_without_being_imported(monkeypatch, tmp_path):
    monkeypatch.syspath_prepend(write_files(tmp_path, {"unsloth.py": "raise SystemExit"}))
    assert any("unsloth is installed" in finding.text and finding.remedy for finding in doctor.other_patchers())


def test_a_working_kernel_passes_and_a_wrong_one_does_not(monkeypatch):
    assert doctor._try_kernel(str(DEVICE)).level == "ok"
    monkeypatch.setattr(kernels, "rms_norm", lambda x, weight, eps: x * weight)
    (problem,) = problems([doctor._try_kernel(str(DEVICE))])
    assert "rms_norm failed" in problem


def test_without_a_gpu_the_last_line_says_so():
    result = run(*LIGER_RUN, "--doctor", CUDA_VISIBLE_DEVICES="")
    assert "There is no GPU" in result.stdout.splitlines()[-1] and "No problems" not in result.stdout
    assert result.returncode == ("\nproblem " in result.stdout)


def test_with_a_gpu_the_last_line_counts_the_problems():
    gpu, problem = doctor.Finding("ok", "GPU", "H100"), doctor.Finding("problem", "torch", "too old")
    assert doctor.conclusion([gpu]) == "No problems found."
    assert doctor.conclusion([gpu, problem]) == "1 problem(s) found."


def test_a_missing_triton_fails_the_trial_though_the_function_would_fall_back(monkeypatch):
    monkeypatch.setattr(runtime, "MISSING_TRITON", "triton cannot be imported")
    (problem,) = problems([doctor._try_kernel(str(DEVICE))])
    assert "triton cannot be imported" in problem
