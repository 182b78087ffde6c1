"""A LoRA layer with one active, unmerged adapter: `base(x) + scale * B(A(dropout(x)))`, whatever the base is."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, nn

from liger_autopatch.core import recompute, runtime
from liger_autopatch.core.dispatch import checking, selective
from liger_autopatch.core.dispatch.attempt import Finished, attempt
from liger_autopatch.core.dispatch.patched import PATCHED, PatchedFunction
from liger_autopatch.core.dispatch.plans import Pattern, Replacement
from liger_autopatch.core.dispatch.rerun import Rerun, require_rerunnable
from liger_autopatch.core.dispatch.scope import Args, Kwargs, require_launchable
from liger_autopatch.core.runtime import Declined, KernelError, Unsupported
from liger_autopatch.core.tracing import graph
from liger_autopatch.core.tracing.graph import Mismatch, Node, without_casts
from liger_autopatch.core.tracing.modules import follow
from liger_autopatch.core.tracing.probe import Probe
from liger_autopatch.core.tracing.recording import Recording
from liger_autopatch.core.zero_hooks import between_hooks, has_only_zero_hooks
from liger_autopatch.integrations.peft import adapts_a_parameter, has_lora
from liger_autopatch.reporting import harmless
from . import operation
from .bit_masks import as_booleans
from .children import Dropout, Linear, LinearReplacement, base_linear, needs_copy, plain_linear, project
from .flat_dropout import masks_for
from .operation import Projection

NO_ADAPTER = "its adapter is merged, disabled or absent"
harmless(f"no match: {NO_ADAPTER}")  # There is then no adapter to compute, as in a reference pass.

_OTHER_RESULT = "the base layer returned another shape or dtype than its kind suggests"


def _as_mask(node: Node) -> Dropout | None:
    """The dropout, if it is no more than a mask and a scale."""
    options = {**dict(zip(("input", "p", "training", "inplace"), node.args, strict=False)), **node.kwargs}
    rate = options.get("p", 0.5)
    return Dropout(rate, node.value.dtype) if 0 < rate < 1 and not options.get("inplace") else None


class LoraPlan(LinearReplacement):
    kernel = "lora"

    def __init__(self, recording: Recording, calls: list[Node], scale: float) -> None:
        self.recording, self.scale = recording, scale
        self.base, self.first, self.second = calls
        self.dropout = next((node for node in recording.nodes if node.op == "dropout"), None)
        self.mask = _as_mask(self.dropout) if self.dropout else None
        self.has_hooks = any(node.op == "hooks" for node in recording.nodes)  # Only a rerun calls them.
        self.formula = f"base(x) + scale * B(A({'dropout(x)' if self.dropout else 'x'}))"

    def adapter(self, module: nn.Module, x: Tensor) -> Projection | None:
        first = plain_linear(follow(module, self.first.target), x)
        second = plain_linear(follow(module, self.second.target), x)
        if first is None or second is None or first.bias is not None or self.has_hooks:
            return None
        return Projection(None, second.bias, first.weight, second.weight, self.scale)

    def whole(self, module: nn.Module, x: Tensor) -> Projection | None:
        """Base and adapter as one projection, if the adapter is plain, and the base plain or 4-bit."""
        adapter, base = self.adapter(module, x), base_linear(follow(module, self.base.target), x)
        if adapter is None or base is None:
            return None
        bias = base.bias
        if adapter.bias is not None:
            if base.packed is not None and base.packed.is_apart:  # The sum would be rounded to the base's dtype.
                return None
            bias = adapter.bias * self.scale if bias is None else bias + adapter.bias * self.scale
            bias = bias.to(runtime.matmul_dtype(x) if base.weight is None else base.weight.dtype)
        return Projection(base.weight, bias, adapter.lora_a, adapter.lora_b, self.scale, None, base.packed)

    def as_linear(self, module: nn.Module, x: Tensor) -> Linear | None:
        projection = self.whole(module, x)
        if projection is None or self.dropout is None or checking.is_on():  # A check turns dropout off.
            return projection and Linear(projection, self.health)
        # Stock's mask follows the strides and the alignment of what it drops.
        if self.mask is None or not recompute.decide(self, x.is_contiguous() and not x.storage_offset()):
            return None
        return Linear(projection._replace(scale=self.scale / (1 - self.mask.rate)), self.health, self.mask)

    def adapter_input(self, rerun: Rerun) -> Tensor:
        """With dropout it is stock's own tensor, cast included: the mask that a seed gives depends on the dtype."""
        return rerun.value(self.dropout or self.recording.inputs[1])

    def _rerun(self, args: Args) -> Rerun:
        """On a flat row it uses the same mask as `project`, since two passes over a batch may take different paths."""
        rerun, masks = Rerun(self.recording, args), masks_for(args[1])
        if self.dropout is not None and self.mask is not None and masks is not None and not checking.is_on():
            x, rate = rerun.up_to(self.dropout.inputs[0]), self.mask.rate
            kept = as_booleans(masks.draw(x, x.shape[-1], rate), x.shape[-1])
            rerun.known[self.dropout] = torch.ops.aten.native_dropout_backward(x, kept, 1 / (1 - rate))
        return rerun

    def _run_under_zero(self, args: Args) -> Tensor:
        """ZeRO-3 has only one layer's weights whole at a time. So the base and A are called, and B adds to the base."""
        second = follow(args[0], self.second.target)
        is_plain = type(second) is nn.Linear and nn.Linear.forward in PATCHED and has_only_zero_hooks(second)
        if not recompute.decide((has_only_zero_hooks, id(second)), is_plain):
            raise Declined("the adapter's own layers are hooked, sharded or not plain nn.Linear")
        rerun = self._rerun(args)
        low_rank, base = rerun.up_to(self.first), rerun.value(self.base)
        try:
            require_launchable(base, low_rank)
            if base.shape != (*low_rank.shape[:-1], second.out_features) or base.dtype != runtime.matmul_dtype(base):
                raise Declined(_OTHER_RESULT)
            if base.dtype == torch.float16 and low_rank.dtype != base.dtype:
                raise Declined(operation.TOO_WIDE_FOR_FP16)
        except Unsupported as failure:
            raise Finished(rerun.finish(), failure) from None
        return between_hooks(
            second, low_rank, lambda x: operation.add_expanded(base, x, second.weight, second.bias, self.scale)
        )

    def call(self, patched: PatchedFunction, args: Args, kwargs: Kwargs) -> object:
        """Without its kernel it still gets a flat row's mask, which a checkpoint's other run may have used."""
        result = attempt(self.health, self.run, None if kwargs else patched.stock, args)
        if result is not None:
            return result
        if self.mask is not None and masks_for(args[1]) is not None and runtime.can_launch(args[1]):
            return self._rerun(args).finish()
        return patched.stock(*args, **kwargs)

    def run(self, *args: Any) -> Tensor:
        module, x = args[:2]
        require_launchable(x)
        if not selective.is_active() and (layer := self.as_linear(module, x)) is not None:
            try:
                return project(x, [layer])[0]
            except Finished as finished:
                raise Finished(finished.result[0], finished.cause) from None
        adapter = self.adapter(module, x)
        if adapter is None:
            return self._run_under_zero(args)
        dtype = runtime.matmul_dtype(x if self.dropout is None else x.new_empty(0, dtype=self.dropout.value.dtype))
        operation.require_fit([adapter._replace(bias=None)], x.shape[-1], dtype)
        rerun = self._rerun(args)
        base = rerun.value(self.base)
        try:
            require_launchable(x, base)
            if base.shape != (*x.shape[:-1], self.base.value.shape[-1]) or base.dtype not in (x.dtype, dtype):
                raise Declined(_OTHER_RESULT)
            y = operation.add_adapter(
                base, self.adapter_input(rerun), adapter, not self.dropout and needs_copy(x, [adapter])
            )
        except (Unsupported, KernelError) as failure:
            raise Finished(rerun.finish(), failure) from None
        return y if adapter.bias is None else y.add_(adapter.bias, alpha=self.scale)


class LoraPattern(Pattern):
    kernels = ("lora",)
    helps_decoding = False
    lookalike = ""

    def claims(self, patched: PatchedFunction, module: nn.Module) -> bool:
        return has_lora(module) and hasattr(module, "in_features") and not adapts_a_parameter(module)

    def examples(self, patched: PatchedFunction, module: nn.Module | None) -> list[list[Tensor]]:
        return [[torch.empty((2, 3, getattr(module, "in_features", 0)), device="cpu")]]

    def recognise(self, patched: PatchedFunction, probe: Probe) -> Replacement:
        recording = probe.record()
        output, x = recording.only_output(), recording.inputs.get(1)
        calls = [node for node in recording.nodes if node.op == "call"]
        if len(calls) != 3:
            many = "several adapters are active, or the adapter has more than its two layers"
            raise Mismatch(NO_ADAPTER if len(calls) < 3 else many)
        require_rerunnable(patched, recording)
        base, first, second = calls
        feed = graph.ancestors(first)[1:]
        is_chain = all(len(call.leaves()) == 1 for call in calls) and base.inputs == [x] and second.inputs == [first]
        is_chain &= all(
            node is x or node.op in ("dropout", "hooks") or without_casts(node) is not node for node in feed
        )
        dropouts = [node for node in recording.nodes if node.op == "dropout"]
        if not is_chain or len(dropouts) > 1 or any(node not in feed for node in dropouts):
            raise Mismatch("its adapter is not two layers in a row")
        tail = graph.ancestors(output, stop=(base, second))
        graph.require_only(tail, frozenset({"add", "mul", "cast", "clone"}), {base.value.dtype})
        if any(node.op in ("input", "parameter") for node in tail) or output.value.dtype != base.value.dtype:
            raise Mismatch("its result is not the base layer's plus the adapter's")
        a, b = (torch.randn(16, generator=probe.generator, dtype=torch.float64) for _ in range(2))
        scale = float(graph.evaluate(output, {base: a * 0, second: b * 0 + 1}, graph.exactly)[0])
        if not graph.agree(graph.evaluate(output, {base: a, second: b}, graph.exactly), a + scale * b):
            raise Mismatch("its result is not the base layer's plus the adapter's")
        return LoraPlan(recording, calls, scale)
