"""Each kernel over random shapes, strides and dtypes."""

import pytest
import torch
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

from tests.ops.accuracy import check
from tests.ops.catalogue import OPERATIONS
from tests.ops.tensors import DTYPES, LAYOUTS, ON_GPU, expanded, plain, transposed, uniform

# On a GPU each width, dtype and alignment is compiled afresh, so there the draws stay among the other tests' variants.
WIDTHS = st.just({}) if ON_GPU else st.builds(dict, width=st.integers(4, 80).map(lambda half: 2 * half))
STRIDES = [plain, transposed, expanded] if ON_GPU else list(LAYOUTS)


@pytest.mark.parametrize("name", OPERATIONS)
@settings(max_examples=6 if ON_GPU else 4, derandomize=True, database=None, deadline=None, phases=[Phase.generate])
@given(data=st.data())
def test_any_shape_stride_and_dtype(name, data):
    torch.manual_seed(data.draw(st.integers(0, 2**16), label="seed"))
    dtypes = DTYPES[1:] if name == "lora" else DTYPES  # LoRA's adapter is the fp32 part.
    dtype = data.draw(st.sampled_from(dtypes), label="dtype")
    rows = data.draw(st.tuples(st.integers(1, 3), st.integers(4, 300 if ON_GPU else 8)), label="rows")
    case = OPERATIONS[name](dtype, rows=rows, **data.draw(WIDTHS, label="width"))
    layouts = {name: data.draw(st.sampled_from(STRIDES), label=f"layout of {name}") for name in case.inputs()}
    seed_layout = data.draw(st.sampled_from([*STRIDES, uniform]), label="layout of gradients")
    check(case.changing(**layouts), seed_layout=seed_layout)
