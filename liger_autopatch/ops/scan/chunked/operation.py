"""The gated delta rule, and Mamba-2's scan, which is the same without the delta. For each head and token:

    S = exp(log_decay) S, or without the delta S = exp(log_decay strength) S
    S += k (strength (v - k S))^T, or without the delta S += k (strength v)^T
    out = q S + skip v

`launchers.Inputs` lists the shapes, and `out` is shaped like `v`. A document starts from S = 0. Saves its inputs, and
for the delta rule each chunk's inverse. Backward recomputes the states.
"""

from __future__ import annotations

import contextlib
import functools
import math
from typing import Generic

import torch
import torch.nn.functional as F
from torch import Tensor
from typing_extensions import NamedTuple

from liger_autopatch.core.autograd.adapter import Operation
from liger_autopatch.core.autograd.records import Gradient, Need, T
from liger_autopatch.core.runtime import Unsupported, can_launch
from liger_autopatch.core.validation import samples
from liger_autopatch.core.validation.first_use import may_launch_directly, or_reference
from liger_autopatch.core.validation.samples import Sampler
from liger_autopatch.ops.scan.documents import (
    continues,
    require_documents,
    require_shape,
    require_tensors,
    with_sorted_documents,
)
from . import launchers
from .launchers import ChunkedLauncher, Inputs, ScanVariant


class Spec(NamedTuple):
    variant: ScanVariant
    dtype: torch.dtype  # the output's dtype
    with_final: bool


class Outputs(NamedTuple, Generic[T]):
    out: T
    final: T | None


class Saved(NamedTuple):
    inputs: Inputs[Tensor]
    inverse: Tensor | None


def reference(spec: Spec, inputs: Inputs[Tensor]) -> Outputs[Tensor]:
    (has_delta, scale, eps), wide = spec.variant, torch.promote_types(inputs.v.dtype, torch.float32)
    q, k, v, log_decay, strength = (x.to(wide) for x in inputs[:5])
    if eps is not None:
        q, k = (x * torch.rsqrt(x.square().sum(-1, keepdim=True) + eps) for x in (q, k))
    q, k = (x.repeat_interleave(v.shape[2] // x.shape[2], 2)[..., None] for x in (q * scale, k))
    decay = (log_decay if has_delta else log_decay * strength).exp() * continues(inputs.documents, v)[..., None]
    initial, outs = inputs.initial, []
    state = v.new_zeros(len(v), v.shape[2], k.shape[3], v.shape[3]) if initial is None else initial.to(wide)
    for query, key, value, kept, beta in zip(*(x.unbind(1) for x in (q, k, v, decay, strength)), strict=True):
        state = state * kept[..., None, None]
        written = value - (key * state).sum(-2) if has_delta else value
        state = state + key * (beta[..., None] * written)[..., None, :]
        outs.append((query * state).sum(-2))
    out = torch.stack(outs, 1) if outs else v * 0
    if inputs.skip is not None:
        out = out + inputs.skip.to(wide)[:, None] * v
    return Outputs(out.to(spec.dtype), state if spec.with_final else None)


def forward(spec: Spec, inputs: Inputs[Tensor], needs: Inputs[Need] | None) -> tuple[Outputs[Tensor], Saved]:
    scan = ChunkedLauncher(spec.variant, inputs)
    prepared = scan.prepare()
    return Outputs(*scan.forward(prepared, spec.dtype, spec.with_final)), Saved(inputs, prepared.inverse)


def backward(spec: Spec, saved: Saved, grads: Outputs[Gradient], needs: Inputs[Need]) -> Inputs[Gradient]:
    d_out = torch.zeros_like(saved.inputs.v) if grads.out is None else grads.out
    scan = ChunkedLauncher(spec.variant, saved.inputs)
    found = scan.backward(scan.prepare(True, saved.inverse), d_out, grads.final)
    if grads.out is None:
        needs = needs._replace(q=None, skip=None)
    return Inputs(*[None if need is None else grad for grad, need in zip(found, needs, strict=True)])


def token_sizes(*sequences: Tensor) -> samples.Sizes:
    """A sample has one short row, since the references keep a state for each token."""
    return (0, 1), (1, samples.length_for(sequences, 1, samples.SHORT_LENGTH))


def _describe(spec: Spec, inputs: Inputs[Tensor]) -> tuple[Spec, Inputs]:
    """Keys have a norm of at most about 1, and strengths are below 1, or the delta rule would diverge."""
    q, k, v, log_decay, strength, skip, initial, documents = inputs
    bound, like, tokens = samples.bound_for(k.shape[3]) / 2, samples.like, token_sizes(q, k, v)
    sequences = like(q, tokens), like(k, tokens, -bound, bound), like(v, tokens)
    steps = like(log_decay, tokens if spec.variant.has_delta else (), -0.125, 0), like(strength, tokens, 0, 1)
    return spec, Inputs(*sequences, *steps, like(skip), like(initial, tokens[:1]), like(documents, tokens, 0, 2))


_operation = Operation("ChunkedScan", forward, backward, reference, sampler=Sampler(_describe, with_sorted_documents))


def run(spec: Spec, inputs: Inputs[Tensor]) -> Outputs[Tensor]:
    """Runs the kernels on tensors that they can read. Raises `Unsupported` before it has any effect."""
    launchers.require_fit(inputs.k, inputs.v)
    if not inputs.q.dtype == inputs.k.dtype == inputs.v.dtype:
        common = functools.reduce(torch.promote_types, [x.dtype for x in inputs[:3]])
        inputs = inputs._replace(q=inputs.q.to(common), k=inputs.k.to(common), v=inputs.v.to(common))
    if may_launch_directly():
        return forward(spec, inputs, None)[0]
    if inputs.initial is not None:  # A cache overwrites its state with the final one.
        inputs = inputs._replace(initial=inputs.initial.clone())
    return _operation(spec, inputs)


def _require_shapes(inputs: Inputs[Tensor], names: tuple[str, ...]) -> None:
    require_tensors(**dict(zip(names, inputs[:5], strict=False)))
    k, v = inputs.k, inputs.v
    if k.ndim != 4 or v.ndim != 4 or not k.shape[2] or v.shape[2] % k.shape[2]:
        raise ValueError(
            f"{names[1]} and {names[2]} have shapes {tuple(k.shape)} and {tuple(v.shape)}; each must be (batch, "
            "length, heads, size), and the first's heads must divide the second's"
        )
    batch, length, heads, size = v.shape
    shapes = [(batch, length, *k.shape[2:])] * 2 + [v.shape] + [(batch, length, heads)] * 2
    for name, x, shape in zip(names, inputs, [*shapes, (heads,), (batch, heads, k.shape[3], size)], strict=False):
        require_shape(name, x, *shape)
    require_documents(inputs.documents, batch, length, v.device)


@or_reference
def _kernel_or_reference(spec: Spec, inputs: Inputs[Tensor]) -> Outputs[Tensor]:
    if can_launch(*inputs[:7]):
        with contextlib.suppress(Unsupported):
            return run(spec, inputs)
    return reference(spec, inputs)


def delta_rule(
    q: Tensor, k: Tensor, v: Tensor, log_decay: Tensor, beta: Tensor, *, scale: float | None = None,
    normalize: bool = True, eps: float = 1e-6, initial_state: Tensor | None = None, return_state: bool = False,
    documents: Tensor | None = None,
) -> Tensor | tuple[Tensor, Tensor]:  # fmt: skip
    """The gated delta rule, over `q`, `k` and `v` of shape (batch, length, heads, size). `v` may have more heads.

    `normalize` gives queries and keys an L2 norm of 1, and `scale`, by default `size ** -0.5`, then multiplies the
    queries. A state is (batch, heads, key size, value size); the one returned is fp32.
    """
    inputs = Inputs(q, k, v, log_decay, beta, None, initial_state, documents)
    _require_shapes(inputs, ("q", "k", "v", "log_decay", "beta", "", "initial_state"))
    variant = ScanVariant(True, q.shape[3] ** -0.5 if scale is None else scale, eps if normalize else None)
    out, final = _kernel_or_reference(Spec(variant, v.dtype, return_state), inputs)
    return out if final is None else (out, final)


class StepSizes(NamedTuple):
    """How a state-space model turns its raw `dt` into step sizes."""

    bias: Tensor | None
    softplus: bool
    limits: tuple[float, float] | None

    def apply(self, dt: Tensor) -> Tensor:
        dt = dt.to(torch.promote_types(dt.dtype, torch.float32))
        dt = dt if self.bias is None else dt + self.bias
        dt = F.softplus(dt) if self.softplus else dt
        is_idle = self.limits is None or (self.softplus and self.limits[0] <= 0 and self.limits[1] == math.inf)
        return dt if is_idle else dt.clamp(*self.limits)  # type: ignore[misc]


def ssm_inputs(
    x: Tensor, dt: Tensor, a: Tensor, b: Tensor, c: Tensor, skip: Tensor | None, steps: StepSizes,
    initial: Tensor | None, documents: Tensor | None,
) -> Inputs[Tensor]:  # fmt: skip
    """Mamba-2's states are (batch, heads, head size, state size), which is the transpose of ours."""
    return Inputs(c, b, x, a, steps.apply(dt), skip, None if initial is None else initial.transpose(2, 3), documents)


def ssm_scan(
    x: Tensor, dt: Tensor, A: Tensor, B: Tensor, C: Tensor, D: Tensor | None = None, *, dt_bias: Tensor | None = None,
    dt_softplus: bool = False, dt_limit: tuple[float, float] | None = None, initial_state: Tensor | None = None,
    return_state: bool = False, documents: Tensor | None = None,
) -> Tensor | tuple[Tensor, Tensor]:  # fmt: skip
    """Mamba-2's scan of `x`, (batch, length, heads, size). `B` and `C` are (batch, length, groups, state size).

    `dt` is (batch, length, heads), and `A`, `D` and `dt_bias` are (heads,). A state is (batch, heads, size, state
    size); the one returned is fp32.
    """
    _require_shapes(Inputs(C, B, x, dt, dt, D, None, documents), ("C", "B", "x", "dt", "dt", "D"))
    require_tensors(A=A)
    require_shape("A", A, x.shape[2])
    require_shape("dt_bias", dt_bias, x.shape[2])
    require_shape("initial_state", initial_state, len(x), *x.shape[2:], B.shape[3])
    inputs = ssm_inputs(x, dt, A, B, C, D, StepSizes(dt_bias, dt_softplus, dt_limit), initial_state, documents)
    out, final = _kernel_or_reference(Spec(ScanVariant(False), x.dtype, return_state), inputs)
    return out if final is None else (out, final.transpose(2, 3).contiguous())
