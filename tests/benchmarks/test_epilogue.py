import json
import sys
from dataclasses import replace
from pathlib import Path

import pytest
import torch

from benchmarks import epilogue, results
from benchmarks.epilogues import job
from benchmarks.epilogues.experiments import TILINGS, TINY_SHAPE
from tests.support.processes import output_of

HOPPER_SHARED_MEMORY = 232448


@pytest.mark.skipif(torch.cuda.is_available() and torch.cuda.get_device_capability() < (9, 0), reason="needs TMA")
@pytest.mark.parametrize(
    ("experiment", "tiling"),
    [(job.gated, TILINGS["gated"][0]), (job.gated, TILINGS["gated"][-1]), (job.softmax, TILINGS["softmax"][0])],
)
def test_fused_epilogues_match_the_separate_form_on_partial_tiles(experiment, tiling):
    small = tiling if torch.cuda.is_available() else replace(tiling, rows=16, columns=32, depth=32)
    variants = experiment(TINY_SHAPE, small)
    job.check(variants)
    with pytest.raises(ValueError, match="differs"):
        job.check({**variants, "fused": lambda: [1.1 * result for result in variants["separate"]()]})


@pytest.mark.slow
def test_every_tiling_compiles_for_hopper_to_its_matrix_and_copy_instructions():
    script = Path(__file__).with_name("compile_epilogues.py")
    compiled = json.loads(output_of(sys.executable, script, TRITON_INTERPRET="0"))
    assert len(compiled) == sum(map(len, TILINGS.values()))
    for shared_memory, ptx in compiled.values():
        assert shared_memory <= HOPPER_SHARED_MEMORY
        assert "wgmma" in ptx
        assert "cp.async.bulk.tensor" in ptx


@pytest.mark.slow
def test_a_run_times_both_epilogues(tmp_path):
    assert epilogue.main(["--tiny", "--csv", str(tmp_path / "r.csv")]) == 0
    assert {row.kernel for row in results.read(tmp_path / "r.csv") if row.value} == {
        "gated_epilogue",
        "softmax_epilogue",
    }
