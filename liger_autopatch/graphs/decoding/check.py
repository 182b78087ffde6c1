"""Compares what a graph has computed for each of its layers with that layer's stock code on the same input."""

from __future__ import annotations

import functools
from collections.abc import Sequence

from torch import Tensor, nn

from liger_autopatch import reporting
from liger_autopatch.core.dispatch import checking, verify
from liger_autopatch.core.dispatch.verify import WrongResult
from liger_autopatch.core.trees import tensors_in
from liger_autopatch.layer.eager import drawing_from
from ..check import NotNow, compare, tolerance_for
from . import cache as caching
from .graph import Launch, RunGraph
from .member import Member

# Rounding may make a router choose another expert for one token. A layer is wrong only if it differs this many times.
MOST_DIFFERENCES = 4
_DIFFERED = reporting.harmless("a graph is used only once each of its layers has matched stock")


def _floats(tensors: Sequence[Tensor]) -> list[Tensor]:
    return [x for x in tensors if x.is_floating_point()]


def _stock(
    member: Member, launch: Launch, layer: nn.Module, hidden: Tensor, tensors: list[Tensor], cached: list[Tensor]
) -> list[Tensor]:
    """The layer's results, its new recurrent state, and its new key and value. The real cache is left as it is."""
    (call, index, form, _, _), cache, written = member.form, launch.cache, list[Tensor]()
    if index is not None and form is not None:
        written = [x.clone() for x in cached[: len(member.states)]]
        cache = caching.with_copy_of_entry(cache, index, form, [*written, *cached[len(written) :]])
    args, kwargs = call.arguments(tensors, cache)
    result = member.code.patched.stock(layer, hidden, *args, **kwargs)
    if form is not None and form.keys is not None:
        written += cache.layers[index].keys[:, :, -1:], cache.layers[index].values[:, :, -1:]
    return _floats([*tensors_in(result), *written])


def _check_layer(graph: RunGraph, launch: Launch, results: Sequence, at: int) -> None:
    member, hidden = graph.members[at], results[at - 1] if at else launch.hidden
    ours, cached = [*tensors_in(results[at]), *member.states], [] if at else list(launch.states)
    if (keys := member.static_keys or launch.slabs[at]) is not None:
        entry = launch.cache.layers[member.form.place]
        ours, cached = ours + keys.newest(entry), [*cached, entry.keys, entry.values]
    stock, ours = functools.partial(_stock, member, launch), _floats(ours)
    args: tuple = member.layer(), hidden, list(launch.tensors), cached
    if at in graph.unchecked:
        with checking.against_stock():
            compare("result", ours, stock(*args), tolerance_for(hidden))
    if _is_due(member):
        verify.check(member.code.health, lambda *_: ours, stock, args)


def _is_due(member: Member) -> bool:
    """Whether LIGER_VERIFY wants this call. It turns dropout off, which a graph cannot, so such layers are left out."""
    return verify.is_due(member.code.health) and not member.spec.may_drop


def is_wanted(graph: RunGraph) -> bool:
    return bool(graph.unchecked or (reporting.settings.verify and any(map(_is_due, graph.members))))


def checked_replay(graph: RunGraph, launch: Launch) -> Sequence[object]:
    """Raises NotNow if stock code must compute this token, and WrongResult once a layer has differed too often."""
    generator, has_differed = graph.pool.device.generator, False
    before = generator.get_state()
    results = graph.replay(launch)
    for at, member in enumerate(graph.members):
        try:
            with drawing_from(generator, before):
                _check_layer(graph, launch, results, at)
            graph.unchecked.pop(at, None)
        except (WrongResult, NotNow) as difference:
            has_differed, graph.unchecked[at] = True, graph.unchecked.get(at, 0) + 1
            if graph.unchecked[at] >= MOST_DIFFERENCES:
                generator.set_state(before)
                member.spec.refusal = str(difference)
                raise
    if has_differed:
        generator.set_state(before)
        raise NotNow(_DIFFERED)
    return results
