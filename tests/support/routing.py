"""Holds a model's top-k choices still between runs.

A router picks experts by `topk`. On a near-tie any change of rounding picks another expert and moves that token's
output by far more than a rounding, which says nothing about a kernel. So the runs being compared all use the
reference run's indices. The scores are still each run's own, so an error in them still shows.
"""

import collections
import contextlib
import threading
from unittest import mock

import torch

from liger_autopatch.batch.prefixes import find_sources
from liger_autopatch.layer.plan import KeepsPlans


class Routing:
    def __init__(self):
        self._choices = []

    def recorded(self):
        def record(scores, dim, chosen):
            self._choices.append(chosen.indices.clone())
            return chosen

        return _after_topk(record)

    def replayed(self, padding_mask=None, ids=None):
        """With the batch's `padding_mask`, a layer that runs on its real tokens gets the choices for those.

        If it then runs on the padding, it gets the rest of the same choices. With the batch's `ids`, a layer
        that shares prefixes gets the choices for the tokens that it computes.
        """
        choices, for_padding = iter(self._choices), collections.deque()
        padding_mask = torch.ones_like(ids) if padding_mask is None and ids is not None else padding_mask
        real = None if padding_mask is None else padding_mask.flatten().bool()
        flat_rows = [real] if ids is None else [real, real & (own := _not_copied(ids, padding_mask)), own]

        def replay(scores, dim, chosen):
            shape = chosen.indices.shape
            if for_padding and for_padding[0].numel() == shape.numel() and len(for_padding[0]) in shape:
                indices = for_padding.popleft().view(shape)
            else:
                indices = next(choices).clone()
            if real is not None and indices.shape != shape:
                if fitting := [x for x in flat_rows if indices.numel() * x.sum() == shape.numel() * len(real)]:
                    for_padding.append(indices.reshape(len(real), -1)[~real])
                    indices = indices.reshape(len(real), -1)[fitting[0]].view(shape)
                else:  # A choice that is not one for each token, such as of keys to attend to, stays the run's own.
                    indices = chosen.indices
            assert indices.shape == chosen.indices.shape, "the runs call topk in different orders"
            return torch.return_types.topk((scores.gather(dim, indices), indices))

        return _after_topk(replay) if real is None else _AfterTopk(replay)


def _not_copied(ids, padding_mask):
    tokens = torch.stack([ids.cpu(), torch.arange(ids.shape[1]).expand_as(ids)], 2).numpy()
    sources = torch.from_numpy(find_sources(tokens, padding_mask.cpu().bool().numpy(), with_padding=False))
    return (sources == torch.arange(len(sources))).to(ids.device)


class _AfterTopk(KeepsPlans):
    """Padding is skipped only in layers that have a plan, which a replaced `torch.topk` would cost them."""

    __module__ = KeepsPlans.__module__  # Kernels run only under the package's own modes.

    def __init__(self, adjust):
        super().__init__()
        self.adjust = adjust

    def __torch_function__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        if func not in (torch.topk, torch.Tensor.topk):
            return result
        named = dict(zip(("input", "k", "dim"), args, strict=False), **kwargs or {})
        return self.adjust(named["input"], named.get("dim", -1), result)


@contextlib.contextmanager
def _after_topk(adjust):
    stock_topk, thread = torch.topk, threading.current_thread()

    def topk(input, k, dim=-1, *args, **kwargs):
        chosen = stock_topk(input, k, dim, *args, **kwargs)
        # Recognition probes a module in a thread of its own; those calls are no part of the run.
        return adjust(input, dim, chosen) if threading.current_thread() is thread else chosen

    with mock.patch.object(torch, "topk", topk), mock.patch.object(torch.Tensor, "topk", topk):
        yield
