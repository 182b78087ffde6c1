"""An embedding lookup, `y = weight[ids]`, with a gradient sink for a tied head to use in the weight's place.

The head's gradient then arrives here, and the lookup adds its few rows to it, where stock fills a second
vocabulary-sized gradient with zeros and adds the two. `weight` is (vocabulary, width). It saves a copy of the ids.
"""

from __future__ import annotations

from typing import Generic

import torch
from torch import Tensor
from typing_extensions import NamedTuple

from liger_autopatch.core import _torch
from liger_autopatch.core.autograd.adapter import SECOND_BACKWARD, Operation
from liger_autopatch.core.autograd.records import Gradient, Need, T
from liger_autopatch.core.validation import samples
from liger_autopatch.core.validation.samples import Blank, Sampler
from .kernels import add_lookups


class Spec(NamedTuple):
    # The ids are not a saved tensor, since a backward pass in stages comes here once for the head and again for the
    # lookup. The lookup's pass empties the list, as the node lives for as long as the script keeps its loss.
    ids: list[Tensor]
    shape: torch.Size  # the weight's shape
    padding: int  # the row that gets no gradient, or -1


class Inputs(NamedTuple, Generic[T]):
    weight: T


class Outputs(NamedTuple, Generic[T]):
    embedded: T
    sink: T


class Saved(NamedTuple):
    inputs: Inputs[None]


def gradient_sink(like: Tensor, shape: torch.Size | None = None) -> Tensor:
    """Zeros like `like` that take no memory: an output whose only job is to receive a gradient."""
    return like.new_zeros(()).expand(like.shape if shape is None else shape).detach()


def reference(spec: Spec, inputs: Inputs[Tensor]) -> Outputs[Tensor]:
    return Outputs(torch.embedding(inputs.weight, spec.ids[0], spec.padding), inputs.weight)


def forward(spec: Spec, inputs: Inputs[Tensor], needs: Inputs[Need]) -> tuple[Outputs[Tensor], Saved]:
    return Outputs(reference(spec, inputs).embedded.detach(), gradient_sink(inputs.weight)), Saved(Inputs(None))


def backward(spec: Spec, saved: Saved, grads: Outputs[Gradient], needs: Inputs[Need]) -> Inputs[Gradient]:
    (vocabulary, width), total = spec.shape, grads.sink
    if grads.embedded is None:
        return Inputs(total)
    if not spec.ids:
        raise RuntimeError(SECOND_BACKWARD)
    ids = spec.ids[0]
    if total is None or not 0 < ids.numel() < vocabulary or not total.is_contiguous():
        dense = torch.ops.aten.embedding_dense_backward(grads.embedded, ids, vocabulary, spec.padding, False)
        total = dense if total is None else dense + total
    else:  # Only the deferred head holds the sink, so this gradient is nobody else's, and can be changed in place.
        add_lookups(total, grads.embedded.reshape(-1, width), ids.flatten(), spec.padding)
    if not _torch.is_graph_kept():
        spec.ids.clear()
    return Inputs(total)


def _restore(spec: Spec, saved: Saved, grads: Outputs[Gradient], needs: Inputs[Need]) -> Inputs[Tensor]:
    """The lookup is linear, so any weight will do."""
    return Inputs(gradient_sink(spec.ids[0].new_empty(0, dtype=needs.weight), spec.shape))


def _describe(spec: Spec, inputs: Inputs[Tensor]) -> tuple[tuple, Inputs]:
    """Backward takes the kernel only with fewer ids than rows. Few distinct ids make long runs for it to add."""
    weight = samples.blank_for(inputs.weight, ((0, 2 * samples.LENGTH),))
    ids = Blank((samples.LENGTH,), spec.ids[0].dtype, 0, min(weight.shape[0], 64))
    return (ids, torch.Size(weight.shape), min(spec.padding, 0)), Inputs(weight)


def _with_zero_sink(spec: Spec, inputs: Inputs[Tensor]) -> Outputs[Tensor]:
    return Outputs(reference(spec, inputs).embedded, inputs.weight - inputs.weight.detach())


_SAMPLER = Sampler(_describe, lambda fields, inputs: (Spec([fields[0]], *fields[1:]), inputs), _with_zero_sink)
_operation = Operation("TiedEmbedding", forward, backward, reference, _restore, is_reusable=True, sampler=_SAMPLER)


def run(ids: Tensor, weight: Tensor, padding_index: int | None) -> Outputs[Tensor]:
    padding = -1 if padding_index is None else padding_index
    return _operation(Spec([ids.clone()], weight.shape, padding), Inputs(weight))
