"""The CUDA graph of a run of layers for one token: capturing it, loading its inputs and replaying it.

Its inputs are static buffers, and its results are copied out at once, so nothing that the script sees aliases its
memory. It writes each new key and value past the end of the cache's views, where they stay unseen until `commit`.
"""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Hashable, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from liger_autopatch.core import _torch
from liger_autopatch.core.runtime import Declined, Unsupported
from liger_autopatch.integrations.caches import Cache
from liger_autopatch.layer.eager import drawing_from
from liger_autopatch.ops.attention.decoding import TableRow
from .. import policy
from ..counts import uncounted
from ..dropout import BufferedDropout, RandomInput
from . import cache as caching
from . import forms
from .cache import Slab
from .forms import BySlot, Part, TensorForm
from .member import Member

_ROW = 8  # A table's rows have this many numbers, so that all are aligned alike.
_MASK = TableRow._fields.index("mask")
_END_OF_ROW = (0,) * (_ROW - _MASK)
_captures = itertools.count()


class Places(NamedTuple):
    """Where a run's cached keys and values lie."""

    slabs: list[Slab | None]  # for each layer
    table: np.ndarray  # a `TableRow` for each layer, still without its mask
    readers: dict[tuple[TensorForm, int], list[int]]  # the layers that read each mask, by its number of keys too


class Launch(NamedTuple):
    """One call's inputs to a graph."""

    hidden: Tensor
    tensors: BySlot  # the other arguments' tensors
    cache: Cache
    states: list[Tensor]  # the recurrent state of the run's first layer
    slabs: list[Slab | None]
    table: np.ndarray


def locate(members: Sequence[Member], cache: Cache) -> Places | None:
    """Makes room in the cache. Returns None if the later layers' entries are not like those that were captured."""
    slabs: list[Slab | None] = []
    readers: dict[tuple[TensorForm, int], list[int]] = {}
    entries, device, table = cache.layers, members[0].form.call.device, list[int]()
    for at, member in enumerate(members):
        (_, index, entry, _, _), slab, row = member.form, None, (0, 0, 0, 0)
        if index is None or entry is None or entry.keys is None:
            if index is not None and at and caching.describe(entries[index], device)[0] != entry:
                return None
        elif member.static_keys is not None:
            row = 0, 0, member.static_keys.capacity, entries[index].keys.shape[2]
        elif (slab := caching.slab_with_room(entries[index], entry, device)) is not None:
            row = slab.key_address, slab.value_address, slab.capacity, slab.length
        else:
            return None
        slabs.append(slab)
        table += row + _END_OF_ROW
        if member.mask is not None:
            readers.setdefault((member.mask, row[3] + 1), []).append(at)
    return Places(slabs, np.array(table, np.int64).reshape(-1, _ROW), readers)


def prepare(places: Places, hidden: Tensor, tensors: BySlot, cache: Cache, states: list[Tensor]) -> Launch | None:
    """Completes the table. Returns None if a mask does not have as many keys as its layers."""
    for (form, keys), layers in places.readers.items():
        mask = tensors[form.slot]
        shape, strides = mask.shape, mask.stride()
        if shape[-1] != keys:
            return None
        if strides[-1] != 1:
            raise Declined("its mask's keys are not adjacent in memory")
        places.table[layers, _MASK : _MASK + 3] = mask.data_ptr(), strides[0] * (shape[0] > 1), strides[1]
    return Launch(hidden, tensors, cache, states, places.slabs, places.table)


class RunGraph:
    """A run's captured graph. Hold the pool's lock for all of its methods but `commit`."""

    def __init__(self, members: Sequence[Member], launch: Launch) -> None:
        self.members, self.pool, first = members, members[0].pool, members[0]
        inputs = {x: buffer for member in members for x, buffer in member.inputs.items() if not x.is_mask}
        self._slots, self._buffers = [x.slot for x in inputs], [first.hidden, *first.states, *inputs.values()]
        self._attends = any(member.spec.attention for member in members)
        self._random: list[RandomInput] = []
        self._outputs: list[Tensor] = []
        self._result: Hashable = None  # the form of a single layer's result
        self.repeats_arguments = [False, *[a.form.call == b.form.call for a, b in itertools.pairwise(members)]]
        # These are the layers that have yet to match stock, each with the number of times that it has differed.
        self.unchecked = dict.fromkeys(range(len(members)), 0)
        device, scratch = self.pool.device, self.pool.scratch
        with torch.inference_mode(False), torch.no_grad():
            self._table = torch.zeros((len(members), _ROW), dtype=torch.int64, device=device.device)
            self._load(launch)
            with uncounted():
                self._warm_up()
            with uncounted() as self.counts:
                self._graph = self.pool.capture(self._run_layers, lets_others_draw=True)
        # Graphs that are captured later leave these alone, but an earlier one may overwrite them.
        self._outputs, self.order = [scratch.hold(x) for x in self._outputs], next(_captures)
        if self.pool.bytes > policy.memory_budget(device.memory()[0], 0):
            raise torch.OutOfMemoryError(policy.NO_ROOM)

    def _warm_up(self) -> None:
        """Compiles the kernels, and declines work that cannot be captured. The random generator is left as it was."""
        device, before = self.pool.device, self.pool.device.generator.get_state()
        for at, member in enumerate(self.members):
            try:
                with drawing_from(device.generator, before), device.refusing_syncs():
                    self._run_layer(at, member.hidden)
                    if not torch.equal(before, device.generator.get_state()):
                        raise Declined("it draws random numbers that would differ from stock's")
            except Unsupported as reason:
                member.spec.refusal = str(reason)
                raise

    def _run_layer(self, at: int, hidden: Tensor) -> object:
        member, dropout = self.members[at], BufferedDropout(self.pool, None)
        self._random = dropout.made  # A layer with dropout is alone in its run.
        with dropout if member.spec.may_drop else contextlib.nullcontext():
            return member.run(hidden, self._table[at])

    def _run_layers(self) -> None:
        results: list = [self.members[0].hidden]
        for at in range(len(self.members)):
            results.append(self._run_layer(at, results[-1]))
        if len(self.members) > 1:
            self._outputs = [torch.stack(results[1:])]
        else:
            self._result, self._outputs = forms.of_results(results[1], self.members[0].cache)

    def load_inputs(self, hidden: Tensor, tensors: BySlot, states: Sequence[Tensor] = ()) -> None:
        _torch.copy_each(self._buffers, [hidden, *states, *[tensors[at] for at in self._slots]])

    def _load(self, launch: Launch) -> None:
        self.load_inputs(launch.hidden, launch.tensors, launch.states)
        if (first := self.members[0]).static_keys is not None:
            first.static_keys.load(launch.cache.layers[first.form.place])
        self._load_table_and_masks(launch.table)

    def _load_table_and_masks(self, table: np.ndarray) -> None:
        if self._attends:  # CUDA stages unpinned memory before the call returns, so the source may be freed.
            self._table.copy_(torch.from_numpy(table), non_blocking=True)
        if self._random:
            masks = [x.buffer.tensor for x in self._random]
            _torch.copy_each(masks, [x.draw(mask) for x, mask in zip(self._random, masks, strict=True)])

    def _results(self, outputs: list[Tensor], cache: object) -> Sequence[object]:
        return outputs[0].unbind() if len(self.members) > 1 else [forms.build(self._result, outputs, cache)]

    @property
    def static_results(self) -> Sequence[object]:
        """Each layer's result in the graph's own memory, with `Part.CACHE` for the cache."""
        return self._results(self._outputs, Part.CACHE)

    def replay(self, launch: Launch) -> Sequence[object]:
        """Each layer's result. The first layer's new recurrent state is in its static buffers."""
        self._load(launch)
        self._graph.replay()
        return self._results([x.clone() for x in self._outputs], launch.cache)

    def replay_loaded(self, table: np.ndarray) -> None:
        """For a caller that has loaded the inputs, and that reads `static_results`."""
        self._load_table_and_masks(table)
        self._graph.replay()

    def commit_first(self, launch: Launch) -> None:
        """Copies out what the first layer has left in static buffers."""
        first = self.members[0]
        if first.static_keys is not None:
            entry = launch.cache.layers[first.form.place]
            entry.update(*first.static_keys.newest(entry))
        if launch.states:
            _torch.copy_each(launch.states, first.states)

    def commit(self, launch: Launch, at: int) -> None:
        """Updates one layer's keys and values, once the model has really called that layer."""
        member, slab = self.members[at], launch.slabs[at]
        if slab is not None:
            slab.advance(launch.cache.layers[member.form.place])
        member.code.health.count_kernel()
