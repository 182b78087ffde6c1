"""Serves TRL's fused head with this package's loss kernel, which needs one matmul fewer for a frozen head.

TRL reads `lm_head.weight` itself and hands it to an autograd function, so that function's `apply` is replaced. It is
recognised by its parameters' names, and by its numbers on a small example.
"""

from __future__ import annotations

import functools
import inspect
import sys
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from liger_autopatch import reporting
from liger_autopatch.core.dispatch import checking
from liger_autopatch.core.dispatch.attempt import attempt
from liger_autopatch.core.dispatch.health import Health, health_of
from liger_autopatch.core.runtime import Declined, matmul_dtype, require_launchable
from liger_autopatch.core.threads import in_fresh_thread
from liger_autopatch.core.trees import tensors_in
from liger_autopatch.ops.loss import log_probs
from liger_autopatch.ops.loss.launchers import Head, Logits, Term
from liger_autopatch.ops.loss.softmax_kernel import Transform

_MODULE, _NAME = "trl.kernels.chunked_logprob", "ChunkedLogProbFunction"
_OUTPUTS = ("log_probs", "entropy", "log_sum_sq_probs", "mean_logits", "is_top1", "score_log_probs")
_patched: list[type] = []


class HeadCall(NamedTuple):
    """The function's arguments, under TRL's names."""

    hidden: Tensor
    weight: Tensor
    bias: Tensor | None
    targets: Tensor
    temperature: float
    chunk_size: int
    final_logit_softcapping: float | None
    logit_scale: float
    outputs: tuple[str, ...]
    support_ids: Tensor | None
    score_ids: Tensor | None
    vocab_size: int | None

    def head(self) -> Head[Tensor]:
        rows = slice(self.vocab_size)
        is_whole = self.vocab_size is None
        bias = self.bias if self.bias is None or is_whole else self.bias[rows]
        return Head(bias, (Term(self.hidden, self.weight if is_whole else self.weight[rows]),))

    def transform(self) -> Transform:
        if self.final_logit_softcapping is None:
            return Transform(self.logit_scale / self.temperature)
        cap = self.final_logit_softcapping
        return Transform(self.logit_scale / cap, cap / self.temperature)

    def results(self, found: log_probs.Outputs) -> tuple[Tensor | None, ...]:
        named = {"entropy": found.entropy, "mean_logits": found.mean_logit}
        named |= {"is_top1": found.is_top.bool()} if "is_top1" in self.outputs else {}
        return found.log_probs, *[named.get(name) if name in self.outputs else None for name in _OUTPUTS[1:]]


def _on_kernel(*args: object) -> tuple[Tensor | None, ...]:
    call = HeadCall._make(args)
    require_launchable(call.hidden, call.weight, call.bias)
    if call.support_ids is not None or call.score_ids is not None or "log_sum_sq_probs" in call.outputs:
        raise Declined("it is asked for a truncated distribution, further tokens' scores or squared probabilities")
    if hasattr(call.weight, "ds_id"):
        raise Declined("its weight is partitioned by ZeRO 3")
    if not len(call.hidden) or call.targets.dtype != torch.int64 or call.targets.device != call.hidden.device:
        raise Declined(reporting.harmless("it has no labelled token, or its labels are not int64 beside them"))
    dtype = matmul_dtype(call.hidden)
    if call.weight.dtype != dtype:
        # These cases compute the logits again in backward, as TRL does, so the kernel would save no matmul.
        if call.weight.requires_grad or call.bias is not None or dtype == torch.float16:
            raise Declined("its weight needs a cast, and it is trained, has a bias or runs in fp16")
        # TRL holds two cast chunks of the weight. We hold one band of it, and two vectors of its width for each token.
        vocabulary = call.vocab_size or len(call.weight)
        if log_probs.BAND + 2 * len(call.hidden) > min(vocabulary, 2 * call.chunk_size):
            raise Declined("its weight needs a cast, and at this size TRL's own head takes less memory")
    bias, [(hidden, weight)] = sinks = call.head()
    with torch.no_grad():
        values = Head(bias if bias is None else bias.to(dtype), (Term(hidden.to(dtype), weight),))
    return call.results(log_probs.run(Logits(values, call.transform()), sinks, call.targets.contiguous()))


def _agrees(apply: Callable[..., Sequence[Tensor | None]], softcap: float | None) -> bool:
    generator = torch.Generator().manual_seed(0)
    leaves = [torch.randn(shape, generator=generator).requires_grad_() for shape in ((8, 4), (12, 4), (12,))]
    leaves[1].data[7], leaves[2].data[7] = leaves[1].data[2], leaves[2].data[2].add_(9)  # These two tie for the top.
    targets, asked = torch.tensor([2, 7, 0, 1, 2, 7, 9, 4]), ("entropy", "mean_logits", "is_top1")
    call = HeadCall._make((*leaves, targets, 0.7, 16, softcap, 1.3, asked, None, None, 10))
    seeds = torch.randn(2, 8, generator=generator).unbind()

    def with_gradients(found: Sequence[Tensor | None]) -> list[Tensor | None]:
        return [*found, *torch.autograd.grad(tensors_in(found[:2]), leaves, seeds)]

    ours = with_gradients(call.results(log_probs.reference(Logits(call.head(), call.transform()), targets)))
    theirs = with_gradients(apply(*call))
    return all(
        a is b if a is None or b is None else a.dtype == b.dtype and torch.allclose(a, b, rtol=1e-4, atol=1e-4)
        for a, b in zip(ours, theirs, strict=True)
    )


def _why_unknown(function: type[torch.autograd.Function]) -> str | None:
    if "apply" in vars(function) or list(inspect.signature(function.forward).parameters)[1:] != [*HeadCall._fields]:
        return "its parameters are not the known ones"
    try:
        agrees = in_fresh_thread(lambda: all(_agrees(function.apply, softcap) for softcap in (None, 20.0)))
    except Exception as error:
        return reporting.with_cause("it does not run on a small example", error)
    return None if agrees else "its numbers differ from the kernel's formula"


def _numbers_of(function: Callable[..., tuple]) -> Callable[..., tuple]:
    """Verification measures errors, so it does not get the boolean result."""
    return lambda *args: function(*args)[: _OUTPUTS.index("is_top1")]


def health() -> Health:
    return health_of(_MODULE, _NAME, "trainer")


def install(is_on: Callable[[], bool]) -> None:
    """Does nothing until the program has imported TRL's trainers."""
    restore()
    function = getattr(sys.modules.get(_MODULE), _NAME, None)
    if function is None:
        return
    stock = function.apply
    if reason := _why_unknown(function):
        health().count_stock(f"no match: {reason}")
        return
    health().entry.formula = "log-probabilities and entropy, without the full logits"

    @functools.wraps(stock)
    def apply(*args: object) -> object:
        if torch.compiler.is_compiling() or len(args) != len(HeadCall._fields) or not is_on() or checking.is_on():
            return stock(*args)
        result = attempt(health(), _on_kernel, _numbers_of(stock), args, verified_as=_numbers_of(_on_kernel))
        return stock(*args) if result is None else result

    function.apply = staticmethod(apply)
    _patched.append(function)


def restore() -> None:
    while _patched:
        delattr(_patched.pop(), "apply")
