"""The recurrences that hybrid models write in PyTorch: each parameter's role, and how a call reaches its kernel."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Mapping
from typing import Any, ClassVar, NamedTuple, TypeAlias

import torch
from torch import Tensor

from . import convolution, selective, selective_kernels
from .chunked import operation as chunked_scan
from .chunked.launchers import ScanVariant
from .chunked.operation import Outputs, StepSizes
from .convolution_kernels import ConvVariant

Given: TypeAlias = Mapping[str, Any]  # a call's arguments by role, with None for those that it lacks


class ScanRequest(NamedTuple):
    variant: Any
    documents: Tensor | None
    dtype: torch.dtype  # the first output's dtype
    with_final: bool
    on_kernel: bool  # If false, the reference computes it.


class ScanFormula:
    """Axes are letters: b is batch, t tokens, h heads, k key heads and c channels. Other letters are widths."""

    kernel: str
    text: str
    axes: ClassVar[dict[str, str]]  # the axes of each role that is a tensor
    like: str  # the role whose axes the output has
    leading: int  # This many roles are the function's first parameters, in order.
    named: dict[str, str]  # the other roles, by the names that their parameters may have
    # These keywords pass the user's boundaries to such a scan. The convolution before it honours the same ones.
    boundaries: tuple[str, ...] = ("seq_idx", "cu_seqlens")

    def nominates(self, parameters: tuple[str, ...], code_names: tuple[str, ...]) -> bool:
        raise NotImplementedError

    def roles(self, parameters: tuple[str, ...]) -> dict[str, str]:
        """Maps each parameter's name to its role."""
        leading = dict(zip(parameters[: self.leading], self.axes, strict=False))
        return leading | {name: self.named[name] for name in parameters[self.leading :] if name in self.named}

    def variants(self, given: Given) -> Iterable[Any]:
        """The variants that the function might compute with these arguments. `proof.py` finds which one it does."""
        raise NotImplementedError

    def compute(self, given: Given, request: ScanRequest) -> Outputs[Tensor]:
        """Raises Unsupported, before it has any effect, if the kernel is requested and cannot take the call."""
        raise NotImplementedError


def _chunked(variant: ScanVariant, inputs: chunked_scan.Inputs[Tensor], request: ScanRequest) -> Outputs[Tensor]:
    spec = chunked_scan.Spec(variant, request.dtype, request.with_final)
    return chunked_scan.run(spec, inputs) if request.on_kernel else chunked_scan.reference(spec, inputs)


class DeltaRule(ScanFormula):
    kernel, text = "delta_rule", "the gated delta rule"
    axes: ClassVar = {"q": "btkd", "k": "btkd", "v": "bthe", "log_decay": "bth", "beta": "bth", "initial": "bhde"}
    like, leading, named = "v", 5, {"initial_state": "initial", "scale": "scale"}
    boundaries = (*ScanFormula.boundaries, "cu_seq_lens_q")  # Its mixer renames that keyword for the scan only.

    def nominates(self, parameters: tuple[str, ...], code_names: tuple[str, ...]) -> bool:
        return len(parameters) >= 5 and "beta" in parameters[3:5] and parameters[0].lower().startswith("q")

    def roles(self, parameters: tuple[str, ...]) -> dict[str, str]:
        swapped = {"beta": "beta", parameters[4]: "log_decay"} if parameters[3] == "beta" else {}
        return super().roles(parameters) | swapped

    def variants(self, given: Given) -> Iterable[ScanVariant]:
        scales = (given["q"].shape[3] ** -0.5, 1.0) if given["scale"] is None else (given["scale"],)
        return [ScanVariant(True, *each) for each in itertools.product(scales, (1e-6, None))]

    def compute(self, given: Given, request: ScanRequest) -> Outputs[Tensor]:
        q, k, v, log_decay, beta, initial = (given[role] for role in self.axes)
        inputs = chunked_scan.Inputs(q, k, v, log_decay, beta, None, initial, request.documents)
        return _chunked(request.variant, inputs, request)


class _StateSpace(ScanFormula):
    kernel, like, leading = "ssm_scan", "x", 5
    is_chunked: bool

    def nominates(self, parameters: tuple[str, ...], code_names: tuple[str, ...]) -> bool:
        has_matrices = [name.upper() for name in parameters[2:5]] == ["A", "B", "C"]
        return has_matrices and ("chunk_size" in parameters) == self.is_chunked

    def variants(self, given: Given) -> Iterable[bool]:
        return True, False  # The variant says whether `dt` goes through a softplus.


_STATE_SPACE = {"D": "skip", "dt_bias": "bias", "delta_bias": "bias"}


class ChunkedStateSpace(_StateSpace):
    text, is_chunked = "a state-space scan with one decay a head", True
    axes: ClassVar = {
        "x": "bthe",
        "dt": "bth",
        "a": "h",
        "b": "btkd",
        "c": "btkd",
        "skip": "h",
        "bias": "h",
        "initial": "bhed",
    }
    named = _STATE_SPACE | {"initial_states": "initial", "initial_state": "initial", "dt_limit": "limits"}

    def compute(self, given: Given, request: ScanRequest) -> Outputs[Tensor]:
        x, dt, a, b, c, skip, bias, initial = (given[role] for role in self.axes)
        steps = StepSizes(bias, request.variant, given["limits"])
        inputs = chunked_scan.ssm_inputs(x, dt, a, b, c, skip, steps, initial, request.documents)
        out, final = _chunked(ScanVariant(False), inputs, request)
        return Outputs(out, None if final is None else final.transpose(2, 3).contiguous())


class SelectiveStateSpace(_StateSpace):
    text, is_chunked = "a state-space scan with a decay for each value", False
    axes: ClassVar = {
        "x": "bct",
        "dt": "bct",
        "a": "cd",
        "b": "bdt",
        "c": "bdt",
        "skip": "c",
        "gate": "bct",
        "bias": "c",
    }
    named = _STATE_SPACE | {"z": "gate"}
    boundaries = ()

    def compute(self, given: Given, request: ScanRequest) -> Outputs[Tensor]:
        x, dt, a, b, c, skip, gate, bias = (given[role] for role in self.axes)
        if request.on_kernel:
            selective_kernels.require_fit(x, a)
        steps = StepSizes(bias, request.variant, None)
        inputs = selective.Inputs(x, dt, a, b, c, None, request.documents)
        return selective.compute(inputs, skip, gate, steps, request.with_final, request.dtype, request.on_kernel)


class CausalConvolution(ScanFormula):
    kernel, text = "causal_conv", "a depthwise causal convolution"
    axes: ClassVar = {"x": "bct", "weight": "cw", "bias": "c"}
    like, leading, named = "x", 2, {"bias": "bias", "dilation": "dilation"}

    def nominates(self, parameters: tuple[str, ...], code_names: tuple[str, ...]) -> bool:
        return parameters[1:3] == ("weight", "bias") and "conv1d" in code_names

    def variants(self, given: Given) -> Iterable[ConvVariant]:
        return [ConvVariant(has_silu, given["dilation"] or 1) for has_silu in (True, False)]

    def compute(self, given: Given, request: ScanRequest) -> Outputs[Tensor]:
        inputs = convolution.Inputs(given["x"], given["weight"], given["bias"], request.documents)
        if not request.on_kernel:
            return Outputs(convolution.reference(request.variant, inputs), None)
        return Outputs(convolution.run(request.variant, inputs).to(request.dtype), None)


FORMULAS = (DeltaRule(), ChunkedStateSpace(), SelectiveStateSpace(), CausalConvolution())
