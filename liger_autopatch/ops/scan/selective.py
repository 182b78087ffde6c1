"""Mamba-1's scan. For each channel and token: `h = exp(dt a) h + dt x b`, and `y = h . c`. A document starts from 0.

`selective_kernels.Inputs` lists the shapes, and `y` is shaped like `x`. Saves its inputs, and recomputes the states.
"""

from __future__ import annotations

import torch
from torch import Tensor
from typing_extensions import NamedTuple

from liger_autopatch.core.autograd.adapter import Operation
from liger_autopatch.core.autograd.records import Gradient, Need
from liger_autopatch.core.runtime import Unsupported, can_launch
from liger_autopatch.core.validation import samples
from liger_autopatch.core.validation.first_use import may_launch_directly, or_reference
from liger_autopatch.core.validation.samples import Sampler
from liger_autopatch.ops.activation import operation as activation_op
from liger_autopatch.ops.activation.kernels import ActivationVariant
from . import selective_kernels
from .chunked.operation import Outputs, StepSizes, token_sizes
from .documents import continues, require_documents, require_shape, require_tensors, with_sorted_documents
from .selective_kernels import Inputs, SelectiveLauncher

_GATE = ActivationVariant("silu")


class Saved(NamedTuple):
    inputs: Inputs[Tensor]


def reference(with_final: bool, inputs: Inputs[Tensor]) -> Outputs[Tensor]:
    wide = torch.promote_types(inputs.x.dtype, torch.float32)
    x, dt, a, b, c = (given.to(wide) for given in inputs[:5])
    state, ys = x.new_zeros(len(x), *a.shape) if inputs.initial is None else inputs.initial.to(wide), []
    sequences = (x[..., None], dt[..., None], b[:, :, None], c[:, :, None], continues(inputs.documents, x))
    for value, step, into, out_of, kept in zip(*(each.unbind(1) for each in sequences), strict=True):
        state = state * (step * a).exp() * kept[:, None, None] + step * value * into
        ys.append((state * out_of).sum(-1))
    return Outputs((torch.stack(ys, 1) if ys else x * 0).to(inputs.x.dtype), state if with_final else None)


def forward(with_final: bool, inputs: Inputs[Tensor], needs: Inputs[Need] | None) -> tuple[Outputs[Tensor], Saved]:
    return Outputs(*SelectiveLauncher(inputs).forward(with_final)), Saved(inputs)


def backward(with_final: bool, saved: Saved, grads: Outputs[Gradient], needs: Inputs[Need]) -> Inputs[Gradient]:
    d_y = torch.zeros_like(saved.inputs.x) if grads.out is None else grads.out
    found = SelectiveLauncher(saved.inputs).backward(d_y, grads.final)
    needs = needs._replace(c=None) if grads.out is None else needs
    return Inputs(*[None if need is None else grad for grad, need in zip(found, needs, strict=True)])


def _describe(with_final: bool, inputs: Inputs[Tensor]) -> tuple[bool, Inputs]:
    x, dt, a, b, c, initial, documents = inputs
    like, tokens = samples.like, token_sizes(x, dt, b, c)
    sequences = like(x, tokens), like(dt, tokens, 0, 0.5), like(a, (), -1, 0), like(b, tokens), like(c, tokens)
    return with_final, Inputs(*sequences, like(initial, tokens[:1]), like(documents, tokens, 0, 2))


_operation = Operation("SelectiveScan", forward, backward, reference, sampler=Sampler(_describe, with_sorted_documents))


def compute(
    given: Inputs[Tensor], skip: Tensor | None, gate: Tensor | None, steps: StepSizes, with_final: bool,
    dtype: torch.dtype, on_kernel: bool,
) -> Outputs[Tensor]:  # fmt: skip
    """The scan with its skip and gate, in the public layout: sequences are (batch, channels or state size, length)."""
    x, dt, b, c = (each.transpose(1, 2) for each in (given.x, given.dt, given.b, given.c))
    initial = None if given.initial is None else given.initial.clone()  # A cache overwrites it with the final state.
    inputs = Inputs(x, steps.apply(dt), given.a, b, c, initial, given.documents)
    if not on_kernel:
        y, final = reference(with_final, inputs)
    else:
        y, final = forward(with_final, inputs, None)[0] if may_launch_directly() else _operation(with_final, inputs)
    if skip is not None:
        y = torch.addcmul(y, x, skip)
    if gate is not None:
        gate = gate.transpose(1, 2)
        y = activation_op.run(_GATE, gate, y, dtype) if on_kernel else activation_op.reference(_GATE, gate.to(y), y)
    return Outputs(y.to(dtype).transpose(1, 2), final)


@or_reference
def selective_scan(
    x: Tensor, dt: Tensor, A: Tensor, B: Tensor, C: Tensor, D: Tensor | None = None, *, z: Tensor | None = None,
    dt_bias: Tensor | None = None, dt_softplus: bool = False, initial_state: Tensor | None = None,
    return_state: bool = False, documents: Tensor | None = None,
) -> Tensor | tuple[Tensor, Tensor]:  # fmt: skip
    """Mamba-1's scan of `x`, (batch, channels, length), plus `D * x`, times `silu(z)`. `dt` and `z` are shaped as `x`.

    `A` is (channels, state size), and `B` and `C` are (batch, state size, length). A state is (batch, channels, state
    size); the one returned is fp32.
    """
    require_tensors(x=x, dt=dt, A=A, B=B, C=C)
    if x.ndim != 3 or A.ndim != 2:
        found = f"{tuple(x.shape)} and {tuple(A.shape)}"
        raise ValueError(f"x and A have shapes {found}; use (batch, channels, length) and (channels, state size)")
    (batch, channels, length), size = x.shape, A.shape[1]
    others = {"dt": dt, "A": A, "B": B, "C": C, "D": D, "z": z, "dt_bias": dt_bias, "initial_state": initial_state}
    shapes = [x.shape, (channels, size), *[(batch, size, length)] * 2, (channels,), x.shape, (channels,)]
    for name, shape in zip(others, [*shapes, (batch, channels, size)], strict=True):
        require_shape(name, others[name], *shape)
    require_documents(documents, batch, length, x.device)
    try:
        selective_kernels.require_fit(x, A)
        on_kernel = can_launch(x, *others.values())
    except Unsupported:
        on_kernel = False
    inputs, steps = Inputs(x, dt, A, B, C, initial_state, documents), StepSizes(dt_bias, dt_softplus, None)
    y, final = compute(inputs, D, z, steps, return_state, x.dtype, on_kernel)
    return y if final is None else (y, final)
