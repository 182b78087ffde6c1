"""CUDA graphs for the tests: real ones on a GPU, and on a CPU an emulation with the same traps.

An emulated graph is the list of operators and kernel launches that its capture saw, each on the very memory that it
had then. No Python of the layer runs in a replay, a capture that reads a tensor on the CPU fails, and whatever a graph
has left in its scratch memory is overwritten once another forward graph runs. Memory that a capture
holds is overwritten by the graphs that were captured before it.
"""

import contextlib
import functools
import itertools
import weakref
from unittest import mock

import torch
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._python_dispatch import _get_current_dispatch_mode_stack as _modes

from liger_autopatch.core import _torch, runtime
from liger_autopatch.graphs import cuda, policy
from tests.support.compare import DEVICE

aten = torch.ops.aten
_NEED_THE_CPU = (aten._local_scalar_dense, aten.nonzero, aten.masked_select, aten.equal, aten._unique2)
_DO_NO_WORK = (aten.empty, aten.empty_like, aten.empty_strided, aten.new_empty, aten.new_empty_strided)


def _same_memory(x):
    """Later changes to `x`'s shape, `.data` or version do not reach it."""
    if not isinstance(x, torch.Tensor):
        return x
    alias = torch.empty(0, dtype=x.dtype).set_(x.untyped_storage(), x.storage_offset(), x.shape, x.stride())
    return alias.conj() if x.is_conj() else alias


def _storages(values):
    return {x.untyped_storage().data_ptr(): x for x in pytree.tree_leaves(values) if isinstance(x, torch.Tensor)}


class Graph(TorchDispatchMode):
    def __init__(self, scratch):
        super().__init__()
        self.scratch, self.work, self.made, self.order = scratch, [], {}, next(scratch.orders)
        self.task, self.is_backward = torch._C._current_graph_task_id(), False

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if any(kind not in runtime.PLAIN_TYPES for kind in types):
            return NotImplemented
        if op.overloadpacket in _NEED_THE_CPU:
            raise RuntimeError(f"operation not permitted when stream is capturing: {op}")
        if torch.Tag.nondeterministic_seeded in op.tags and "attention" not in op.name():
            raise RuntimeError(f"a graph would draw its own random numbers: {op}")
        self.is_backward |= torch._C._current_graph_task_id() != self.task
        given = pytree.tree_map(_same_memory, (args, kwargs or {}))
        result = op(*args, **(kwargs or {}))
        known, outputs = _storages(given), pytree.tree_map(_same_memory, result)
        new = {address: x for address, x in _storages(outputs).items() if address not in known}
        if torch.Tag.inplace_view not in op.tags and op.overloadpacket is not aten.set_:
            self.made |= new
            if op.overloadpacket not in _DO_NO_WORK and (new or op._schema.is_mutable):
                self.work.append(functools.partial(self._run, op, *given, outputs if new else None))
        return result

    @staticmethod
    def _run(op, args, kwargs, outputs):
        result = op(*args, **kwargs)
        for target, value in zip(pytree.tree_leaves(outputs), pytree.tree_leaves(result), strict=False):
            if isinstance(target, torch.Tensor):
                target.copy_(value)

    def launch(self, interpret, kernel, grid, arguments):
        with _disable_current_modes():
            self.work.append(functools.partial(interpret, kernel, grid, tuple(map(_same_memory, arguments))))
            interpret(kernel, grid, arguments)

    def spoil(self):
        for address, x in self.made.items():
            if address not in self.scratch.held:
                x.untyped_storage().fill_(255)

    def replay(self):
        for address, x in self.scratch.held.items():
            if self.scratch.held_since[address] > self.order:
                x.untyped_storage().fill_(255)
        if not self.is_backward:
            while self.scratch.in_use:
                self.scratch.in_use.pop().spoil()
        self.scratch.in_use.append(self)
        with torch.inference_mode(False), torch.no_grad(), torch._C._DisableAutocast():
            for step in self.work:
                step()


class Scratch:
    def __init__(self):
        self.bytes, self.in_use, self.orders = 0, [], itertools.count()
        self.held, self.held_since = weakref.WeakValueDictionary(), {}

    @property
    def held_bytes(self):
        return sum(x.nbytes for x in self.held.values())

    def hold(self, x):
        address = x.untyped_storage().data_ptr()
        self.held[address], self.held_since[address] = x, self.order
        return x

    def reserve(self, count):
        pass

    def borrow(self, x):
        return _same_memory(x)

    def capture(self, work, will_hold=False, lets_others_draw=False):
        graph, interpret, count = Graph(self), runtime.Kernel._interpret, _torch.count_dispatch_modes
        self.order = graph.order
        with (
            mock.patch.object(runtime.Kernel, "_interpret", lambda *args: graph.launch(interpret, *args)),
            mock.patch.object(_torch, "count_dispatch_modes", lambda: count() - (graph in _modes())),
            mock.patch.object(_torch, "disable_dispatch_modes", contextlib.nullcontext),
            graph,
        ):
            work()
        self.in_use.append(graph)
        self.bytes = max(self.bytes, sum(x.untyped_storage().nbytes() for x in graph.made.values()))
        return graph


class EmulatedDevice:
    device, generator = torch.device("cpu"), torch.default_generator

    def stream(self):
        return 0

    def memory(self):
        return 2**36, 0

    def refusing_syncs(self):
        return contextlib.nullcontext()

    def new_scratch(self):
        return Scratch()


@contextlib.contextmanager
def forced_replay():
    """Each layer is captured at the third call that it could be replayed for. Yields the device, to be patched."""
    device = cuda.CudaDevice(torch.device("cuda", 0)) if DEVICE.type == "cuda" else EmulatedDevice()
    device.timed = lambda work: (work(), policy.Timing(cpu=1.0, gpu=1e-9))
    device.allocated, device.peak = lambda: 0, lambda: 2**30
    at_once = mock.patch.multiple(policy, TIMINGS=1, CAPTURE_COST=0, CAPTURING_SHARE=1.0, HEADROOM=0)
    with mock.patch.object(cuda, "open_device", lambda _: device), at_once:
        yield device
