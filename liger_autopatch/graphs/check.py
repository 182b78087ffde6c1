"""Checks a capture's first replay against an eager run of the same call."""

from __future__ import annotations

import torch
from torch import Tensor

from liger_autopatch.core._torch import allows_tf32
from liger_autopatch.core.dispatch.verify import WrongResult
from liger_autopatch.core.runtime import Declined, matmul_dtype
from .call import LayerCall
from .capture import Capture, gradients_here
from .counts import uncounted
from .rerun import leaf_like

# At another size a matmul may sum in another order, and a router may then break a tie the other way. A graph that has
# missed part of the layer's work is off by far more.
_TOLERANCE = {torch.float32: 2e-3, torch.float16: 2e-2, torch.bfloat16: 8e-2}


def tolerance_for(hidden: Tensor) -> float:
    dtype = matmul_dtype(hidden)
    return _TOLERANCE.get(torch.float16 if dtype is torch.float32 and allows_tf32() else dtype, 1e-6)


def _norms(tensors: list[Tensor]) -> list[float]:
    wide = (x.to(torch.promote_types(x.dtype, torch.float32)) for x in tensors)
    return torch.stack([torch.linalg.vector_norm(x).double() for x in wide]).tolist()


def compare(what: str, ours: list[Tensor], expected: list[Tensor], tolerance: float) -> None:
    if [(x.shape, x.dtype) for x in ours] != [(x.shape, x.dtype) for x in expected]:
        raise WrongResult(f"its first replay gave other {what}s than eager")
    differences = [a != b if a.dtype is torch.bool else a - b for a, b in zip(ours, expected, strict=True)]
    norms = _norms([*expected, *differences])
    sizes, errors, roots = norms[: len(ours)], norms[len(ours) :], [max(x.numel(), 1) ** 0.5 for x in ours]
    if not sum(sizes) < float("inf"):
        raise NotNow("a batch that is not finite cannot show that a replay is right")
    # Some gradients are only rounding noise, such as that of a bias on the keys. The tolerance needs a floor.
    noise = max(size / root for size, root in zip(sizes, roots, strict=True)) / 8
    for at, (size, error, root) in enumerate(zip(sizes, errors, roots, strict=True)):
        if not error <= tolerance * max(size, noise * root):
            raise WrongResult(f"in its first replay, {what} {at} was off by {error:.1e} in {size:.1e}")


class NotNow(Declined):
    """The capture may be tried again on a later batch."""


def check(capture: Capture, call: LayerCall) -> None:
    """Raises WrongResult if they differ. The generator is left wherever the two runs have taken it."""
    generator, hidden = capture.pool.device.generator, call.args[1]
    tolerance = tolerance_for(hidden) * len(call.layers) ** 0.5  # Each layer adds rounding errors of its own.
    before = generator.get_state()
    leaves = [x.clone() if x.is_inference() else leaf_like(x, x) for x in call.differentiable()]
    with uncounted():
        expected = capture.context.outputs(call, leaves)
    after = generator.get_state()
    generator.set_state(before)
    with torch.no_grad():
        outputs, saved = capture.forward(call)
        if not torch.equal(after, generator.get_state()):
            raise WrongResult("its first replay drew other random numbers than eager")
        compare("result", outputs, expected, tolerance)
        if capture.grad_outputs:
            own, ends = torch.Generator(hidden.device).manual_seed(0), [expected[at] for at in capture.grad_outputs]
            grads = [torch.randn(y.shape, generator=own, dtype=y.dtype, device=y.device).div_(64) for y in ends]
            wanted = [grad for grad in gradients_here(ends, leaves, grads) if grad is not None]
            generator.set_state(before)
            compare("gradient", capture.backward(call, saved, grads, call.weights), wanted, tolerance)
