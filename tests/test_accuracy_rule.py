"""The tests' own measure: its reference is exact where kernels work, and pooling does not hide a steady fault."""

import pytest
import torch

from tests.support.compare import pooled_differences
from tests.support.models import tiny_model
from tests.support.reference import precise_copy
from tests.support.steps import MAX_BATCHES


@pytest.mark.parametrize("family", ["llama", "gemma2"])
def test_the_reference_does_not_round_its_norms_to_fp32(family):
    norm = precise_copy(tiny_model(family, dtype=torch.float32)).model.norm
    x = torch.randn(3, len(norm.weight), dtype=torch.float64, generator=torch.Generator().manual_seed(0))
    x, eps = x.to(norm.weight.device), getattr(norm, "eps", None) or norm.variance_epsilon
    exact = x / (x.square().mean(-1, keepdim=True) + eps).sqrt() * (norm.weight + (family == "gemma2"))
    torch.testing.assert_close(norm(x), exact, rtol=1e-13, atol=0)


@pytest.mark.parametrize(("ratio", "passes"), [(1.9, True), (2.1, False)])
def test_a_steady_error_passes_only_below_twice_stocks(ratio, passes):
    def trial(seed):
        reference, noise = torch.randn(2, 100, dtype=torch.float64, generator=torch.Generator().manual_seed(seed))
        return [{"result": reference + 1e-3 * scale * noise} for scale in (ratio, 1, 0)]

    assert (not pooled_differences(map(trial, range(MAX_BATCHES)))) == passes
