"""Triton's interpreter accepts code that its compiler rejects.

`compile_ahead` itself asserts that each variant fits the target's shared memory and has no gated instruction.
"""

import sys

import pytest

from tests.ops.launches import every_kernel
from tests.support.processes import REPOSITORY, output_of

OTHERS = ("sm_75", "sm_80", "sm_100", "sm_120", "gfx942")
# The kernels that a target leaves to stock code, by the start of their names.
DECLINED = {"sm_100": ("_rows_by_", "_sum_rows")}
DECLINED["sm_75"] = ("attention_", "masked_low_rank", "masked_gradient_", *DECLINED["sm_100"])


@pytest.mark.parametrize("target", ["sm_90", *(pytest.param(x, marks=pytest.mark.slow) for x in OTHERS)])
def test_every_kernel_compiles(target):
    output = output_of(sys.executable, "-m", "tests.ops.compile_ahead", target, cwd=REPOSITORY, TRITON_INTERPRET=0)
    compiled = {line.split()[2] for line in output.splitlines() if line.startswith(f"compiled {target} ")}
    names = [kernel.name for kernel in every_kernel()]
    assert len(names) == len(set(names)), "kernels are told apart by name"
    assert compiled and compiled == {name for name in names if not name.startswith(DECLINED.get(target, ()))}


@pytest.mark.slow
@pytest.mark.parametrize("target", ["sm_86", "sm_90", *OTHERS])
def test_every_tiling_fits_shared_memory(target):
    command = (sys.executable, "-m", "tests.ops.compile_ahead", "--tilings", target)
    output = output_of(*command, cwd=REPOSITORY, timeout=1800, TRITON_INTERPRET=0)  # A cold cache takes many minutes.
    attention = output.count(f"{target} attention_forward")
    assert attention == 0 if target == "sm_75" else attention >= 8
    assert output.count(f"{target} scan_backward") == 34
