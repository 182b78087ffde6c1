"""The manual's figures are the results file's, and its switches work."""

import re

import pytest

from benchmarks import results
from benchmarks.step_results import by_workload, ratio, value
from benchmarks.training.workloads import JOBS, PEERS, WORKLOADS
from liger_autopatch.config import KERNELS, parse_selection
from tests.support.processes import REPOSITORY

README, BENCHMARKS = ((REPOSITORY / name).read_text("utf-8") for name in ("README.md", "docs/benchmarks.md"))


@pytest.fixture(scope="module")
def measured():
    return by_workload(results.read_by_gpu(results.DEFAULT_PATH)["NVIDIA H200"])


@pytest.mark.parametrize("name", WORKLOADS)
def test_every_workload_has_its_measured_time(measured, name):
    if name not in measured:
        assert re.search(rf"(?m)^Not measured yet: .*\b{re.escape(name)}\b", BENCHMARKS)
        return
    time = f"{value(measured[name], 'ours', 'time_ms'):.1f}"
    before = r"ours +\| " if name in JOBS else r".*\| "
    assert re.search(rf"(?m)^\| {re.escape(name)} +\| {before}{re.escape(time)} ", BENCHMARKS)


def test_the_headline_leads_with_trl_and_gives_the_weakest_result(measured):
    first = re.search(r"TRL's default SFT .*? ([\d.]+) x", README)[1]
    assert first == f"{ratio(measured['trl-sft'], 'time_ms', 'eager', 'ours'):.1f}"
    gains = [ratio(cells, "time_ms", peer, "ours") for cells in measured.values() for peer in PEERS]
    assert re.search(r"(?s)weakest .*? ([\d.]+) x", README)[1] == f"{min(filter(None, gains)):.2f}"


@pytest.mark.parametrize("kernel", ["unpad", "replay"])
def test_the_readme_says_how_to_turn_off(kernel):
    selection = re.search(rf"(?m)^\| \[`{kernel}`\].*`LIGER_KERNELS=(\S+)`", README)[1]
    assert parse_selection(selection) == set(KERNELS) - {kernel}
