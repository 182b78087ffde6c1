"""Mamba-1's scan. For each channel and token: `h = exp(dt a) h + dt x b`, and `y = h . c`. A document starts from 0.

`Inputs` lists the shapes, and `y` is shaped like `x`. Saves its inputs. Backward recomputes the states.
"""

from __future__ import annotations

from typing import Generic

import torch
from torch import Tensor
from typing_extensions import NamedTuple

from liger_autopatch.core.autograd.adapter import Operation
from liger_autopatch.core.autograd.records import Gradient, Need, T
from liger_autopatch.core.runtime import Unsupported, can_launch
from liger_autopatch.core.validation import samples
from liger_autopatch.core.validation.first_use import may_launch_directly, or_reference
from liger_autopatch.core.validation.samples import Sampler
from liger_autopatch.ops.activation import operation as activation_op
from liger_autopatch.ops.activation.kernels import ActivationVariant
from . import selective_kernels
from .chunked.operation import Outputs, StepSizes, token_sizes
from .documents import continues, require_documents, require_shape, require_tensors, with_sorted_documents
from .selective_kernels import SelectiveLauncher

_GATE = ActivationVariant("silu")


class Inputs(NamedTuple, Generic[T]):
    x: T  # (batch, length, channels)
    dt: T
    a: T  # (channels, state size)
    b: T  # (batch, length, state size)
    c: T
    initial: T | None  # (batch, channels, state size)
    documents: T | None  # (batch, length)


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
    return Outputs(*SelectiveLauncher(*inputs[:5], inputs.documents).forward(inputs.initial, with_final)), Saved(inputs)


def backward(with_final: bool, saved: Saved, grads: Outputs[Gradient], needs: Inputs[Need]) -> Inputs[Gradient]:
    inputs = saved.inputs
    d_y = torch.zeros_like(inputs.x) if grads.out is None else grads.out
    found = SelectiveLauncher(*inputs[:5], inputs.documents).backward(inputs.initial, d_y, grads.final)
    needs = needs._replace(c=None) if grads.out is None else needs
    return Inputs(*[None if need is None else grad for grad, need in zip((*found, None), needs, strict=True)])


def _describe(with_final: bool, inputs: Inputs[Tensor]) -> tuple[bool, Inputs]:
    x, dt, a, b, c, initial, documents = inputs
    like, tokens = samples.like, token_sizes(x, dt, b, c)
    sequences = like(x, tokens), like(dt, tokens, 0, 0.5), like(a, (), -1, 0), like(b, tokens), like(c, tokens)
    return with_final, Inputs(*sequences, like(initial, tokens[:1]), like(documents, tokens, 0, 2))


_operation = Operation("SelectiveScan", forward, backward, reference, sampler=Sampler(_describe, with_sorted_documents))


class SelectiveCall(NamedTuple):
    """A call's arguments in the public layout, where sequences are (batch, channels or state size, length)."""

    x: Tensor
    dt: Tensor
    a: Tensor
    b: Tensor
    c: Tensor
    skip: Tensor | None
    gate: Tensor | None
    steps: StepSizes
    initial: Tensor | None
    documents: Tensor | None

    def tensors(self) -> list[Tensor | None]:
        return [*self[:7], self.steps.bias, self.initial]

    def require_shapes(self) -> None:
        require_tensors(x=self.x, dt=self.dt, A=self.a, B=self.b, C=self.c)
        if self.x.ndim != 3 or self.a.ndim != 2:
            found = f"{tuple(self.x.shape)} and {tuple(self.a.shape)}"
            raise ValueError(f"x and A have shapes {found}; use (batch, channels, length) and (channels, state size)")
        (batch, channels, length), size = self.x.shape, self.a.shape[1]
        names = "dt", "A", "B", "C", "D", "z", "dt_bias", "initial_state"
        shapes = [self.x.shape, (channels, size), *[(batch, size, length)] * 2, (channels,), self.x.shape, (channels,)]
        for name, x, shape in zip(names, self.tensors()[1:], [*shapes, (batch, channels, size)], strict=True):
            require_shape(name, x, *shape)
        require_documents(self.documents, batch, length, self.x.device)

    def run(self, with_final: bool, dtype: torch.dtype, on_kernel: bool) -> Outputs[Tensor]:
        x, dt, b, c = (each.transpose(1, 2) for each in (self.x, self.dt, self.b, self.c))
        initial = None if self.initial is None else self.initial.clone()  # A cache overwrites it with the final state.
        inputs = Inputs(x, self.steps.apply(dt), self.a, b, c, initial, self.documents)
        if not on_kernel:
            y, final = reference(with_final, inputs)
        else:
            y, final = forward(with_final, inputs, None)[0] if may_launch_directly() else _operation(with_final, inputs)
        if self.skip is not None:
            y = torch.addcmul(y, x, self.skip)
        if self.gate is not None:
            gate = self.gate.transpose(1, 2)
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
    call = SelectiveCall(x, dt, A, B, C, D, z, StepSizes(dt_bias, dt_softplus, None), initial_state, documents)
    call.require_shapes()
    try:
        selective_kernels.require_fit(x, A)
        on_kernel = can_launch(x, *call.tensors())
    except Unsupported:
        on_kernel = False
    y, final = call.run(return_state, x.dtype, on_kernel)
    return y if final is None else (y, final)
