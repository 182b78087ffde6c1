"""Random programs of tensor operations give the same values and gradients on deferred logits as on real ones."""

import pytest
import torch
import torch.nn.functional as F

from liger_autopatch.core.dispatch.health import Health
from liger_autopatch.ops.loss.launchers import Head, Term
from liger_autopatch.ops.loss.logits.creation import defer_head
from liger_autopatch.reporting import Entry
from tests.support.compare import DEVICE
from tests.support.configs import HIDDEN, VOCABULARY

hypothesis = pytest.importorskip("hypothesis")
st = hypothesis.strategies
PROGRAMS = 200


def noise(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape))).to(DEVICE)


def indices(shape, below):
    """Never out of range: on a GPU that is no exception, but the end of the process's kernels."""
    return (torch.arange(torch.Size(shape).numel()) * 7 % below).view(shape).to(DEVICE)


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
    "clamp": lambda z: z.clamp(max=0.5),
    "a factor for each row": lambda z: z * noise(*z.shape[:-1], 1),
    "a factor for each token": lambda z: z * noise(z.shape[-1]),
    "mask": lambda z: z.masked_fill(z > 1, 0),
    "column": lambda z: z[..., 3],
    "columns": lambda z: z[..., [min(5, z.shape[-1] - 1), 0]],
}
# These take the tensor that a line names, and the latest one of the other source.
PAIRS = {
    "difference": lambda z, other: z - other,
    "product": lambda z, other: other * z,
    "product in place": lambda z, other: z.mul_(other),
    "mixture": lambda z, other: torch.stack([z, other]).logsumexp(0),
    "cross": lambda z, other: other.detach().softmax(-1) * z.log_softmax(-1),
    "kl": lambda z, other: F.kl_div(other.detach().log_softmax(-1), z.softmax(-1), reduction="none"),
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
    "total": lambda z: z.sum(),
    "several indices": lambda z: z.gather(-1, indices([*z.shape[:-1], 3], z.shape[-1])),
    "read": lambda z: z.sin(),
}


def head(hidden_size, entry):
    """Logits, deferred if there is an entry to count them in, and the leaves that they come from."""
    weight = noise(VOCABULARY, hidden_size) / 8
    bias, hidden, weight = leaves = [x.requires_grad_() for x in (noise(VOCABULARY), noise(2, 5, hidden_size), weight)]
    if entry is None:
        return F.linear(hidden, weight, bias).clone(), leaves
    logits, source = defer_head(Health(entry), Head(bias, (Term(hidden, weight),)))
    source.distillation = source.health
    return logits, leaves


def run(program, entry=None):
    """Each line acts on one of a source's tensors so far. Returns the results, the gradients and those tensors."""
    (first, leaves), (second, more_leaves) = head(HIDDEN, entry), head(HIDDEN // 2, entry)
    by_source, results = ([first], [second]), []
    for name, back, source in program:
        tensors = by_source[source]
        z = tensors[max(len(tensors) - 1 - back, 0)]
        found = PAIRS[name](z, by_source[1 - source][-1]) if name in PAIRS else (OPERATIONS | REDUCTIONS)[name](z)
        (results if name in REDUCTIONS else tensors).append(found)
    total = sum((result * noise(*result.shape)).sum() for result in results)
    grads = torch.autograd.grad(total, leaves + more_leaves, materialize_grads=True) if total.requires_grad else []
    return [*results, *grads, *[z.detach() + 0 for tensors in by_source for z in tensors]]


def lines(names, least, most):
    choices = list(names), [0, 0, 0, 1, 2], [0, 0, 0, 1]
    return st.lists(st.tuples(*map(st.sampled_from, choices)), min_size=least, max_size=most)


BLOCK = st.tuples(lines(OPERATIONS, 1, 3), lines(PAIRS, 0, 2), lines(OPERATIONS, 0, 1), lines(REDUCTIONS, 1, 2))


def test_random_programs():
    entry = Entry("", "", "")

    @hypothesis.settings(
        max_examples=PROGRAMS,
        derandomize=True,
        deadline=None,
        database=None,
        suppress_health_check=list(hypothesis.HealthCheck),
    )
    @hypothesis.given(st.lists(BLOCK, min_size=1, max_size=2))
    def check(blocks):
        assert_same_results([line for block in blocks for part in block for line in part], entry)

    check()
    noise(1).item()  # raises if the GPU has failed, which would have rejected every program since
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
