"""Random programs of tensor operations give the same values and gradients on deferred logits as on real ones."""

import pytest
import torch
import torch.nn.functional as F

from liger_autopatch.dispatch.health import Health
from liger_autopatch.kernels.losses import Head, Term
from liger_autopatch.logits import defer_head
from liger_autopatch.reporting import Entry
from tests.support.compare import DEVICE
from tests.support.configs import HIDDEN, VOCABULARY

hypothesis = pytest.importorskip("hypothesis")
st = hypothesis.strategies
PROGRAMS = 120


def noise(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape))).to(DEVICE)


def indices(shape, below):
    return (torch.arange(torch.Size(shape).numel(), device=DEVICE) * 7 % below).view(shape)


def unseen_by_autograd(z):
    with torch.no_grad():
        z.mul_(0.5)
    return z


OPERATIONS = {
    "shift": lambda z: z[..., 1:, :],
    "stride": lambda z: z[::2],
    "select": lambda z: z[-1],
    "unbind": lambda z: z.unbind()[0],
    "chunk": lambda z: z.chunk(2)[-1],
    "repeat rows": lambda z: z[indices([3], len(z)).clamp(max=1)],
    "mask rows": lambda z: z[indices(z.shape[:-1], 3) != 1],
    "trim vocabulary": lambda z: z[..., : VOCABULARY - 32],
    "flatten": lambda z: z.reshape(-1, z.shape[-1]),
    "unsqueeze": lambda z: z[None],
    "squeeze": lambda z: z.squeeze(0),
    "swap rows": lambda z: z.transpose(0, max(z.ndim - 2, 0)),
    "swap vocabulary": lambda z: z.transpose(-1, -2),
    "contiguous": lambda z: z.contiguous(),
    "clone": lambda z: z.clone(),
    "detach": lambda z: z.detach(),
    "double": lambda z: z.double().float(),
    "scale": lambda z: -1.5 * z,
    "divide": lambda z: z / 0.7,
    "negate": lambda z: -z,
    "tanh": lambda z: z.tanh(),
    "bias": lambda z: z + noise(z.shape[-1]),
    "offset": lambda z: z - noise(*z.shape[:-1], 1),
    "normalise": lambda z: z - z.logsumexp(-1, keepdim=True),
    "log_softmax": lambda z: z.log_softmax(-1),
    "softmax": lambda z: z.softmax(-1),
    "exp": lambda z: z.log_softmax(-1).exp(),
    "weighted": lambda z: z.softmax(-1) * z,
    "divide in place": lambda z: z.div_(2),
    "scale a part in place": lambda z: z[:1].mul_(3),
    "scale in place without autograd": unseen_by_autograd,
    "add in place": lambda z: z.add_(1),
}
REDUCTIONS = {
    "cross_entropy": lambda z: F.cross_entropy(
        z.reshape(-1, z.shape[-1]), indices([z.shape[:-1].numel()], z.shape[-1])
    ),
    "cross_entropy by position": lambda z: F.cross_entropy(
        z.movedim(-1, 1), indices(z.shape[:-1], z.shape[-1]), reduction="none", ignore_index=7, label_smoothing=0.1
    ),
    "gather": lambda z: z.gather(-1, indices([*z.shape[:-1], 1], z.shape[-1])),
    "logsumexp": lambda z: z.logsumexp(-1),
    "sum": lambda z: z.sum(-1),
    "mean": lambda z: z.mean(),
    "mean of rows": lambda z: z.mean(0),
    "max": lambda z: z.detach().max(-1).values,
    "read": lambda z: z.sin(),
}


def run(program, entry=None):
    """Each line acts on one of the tensors so far. Returns the results, the gradients and those tensors."""
    leaves = [t.requires_grad_() for t in (noise(VOCABULARY), noise(2, 5, HIDDEN), noise(VOCABULARY, HIDDEN) / 8)]
    bias, hidden, weight = leaves
    deferred = entry is not None
    logits = (
        defer_head(Health(entry), Head(bias, (Term(hidden, weight),)))[0]
        if deferred
        else F.linear(hidden, weight, bias)
    )
    tensors, results = [logits if deferred else logits.clone()], []
    for name, back in program:
        z = tensors[max(len(tensors) - 1 - back, 0)]
        (tensors if name in OPERATIONS else results).append((OPERATIONS | REDUCTIONS)[name](z))
    total = sum((result * noise(*result.shape)).sum() for result in results)
    grads = torch.autograd.grad(total, leaves) if total.requires_grad else []
    return [*results, *grads, *[z.detach() + 0 for z in tensors]]


def lines(names, most):
    return st.lists(
        st.tuples(st.sampled_from(list(names)), st.sampled_from([0, 0, 0, 1, 2])), min_size=1, max_size=most
    )


def test_random_programs():
    entry = Entry("", "", "")

    @hypothesis.settings(
        max_examples=PROGRAMS,
        derandomize=True,
        deadline=None,
        database=None,
        suppress_health_check=list(hypothesis.HealthCheck),
    )
    @hypothesis.given(st.lists(st.tuples(lines(OPERATIONS, 4), lines(REDUCTIONS, 2)), min_size=1, max_size=2))
    def check(blocks):
        assert_same_results([line for block in blocks for part in block for line in part], entry)

    check()
    assert entry.kernel_calls > PROGRAMS // 2 and entry.stock_calls > PROGRAMS // 10


def assert_same_results(program, entry):
    try:
        stock = run(program)
    except (RuntimeError, IndexError, ValueError, TypeError):
        hypothesis.reject()
    for ours, expected in zip(run(program, entry), stock, strict=True):
        assert (ours.shape, ours.dtype) == (expected.shape, expected.dtype)
        # Results can cancel to nothing, so the bound follows the terms: a row's sum of fp32 roundings.
        bound = VOCABULARY * torch.finfo(torch.float32).eps * max(float(expected.detach().nan_to_num().norm()), 10)
        torch.testing.assert_close(ours, expected, rtol=0, atol=bound, equal_nan=True)
