"""Puts a queue before the buckets of each ZeRO optimizer, or else turns the kernels off for as long as it lives.

An optimizer keeps its queue under `disabled()` and after `deactivate()`, since one rank may call those alone.
"""

from __future__ import annotations

import contextlib
import functools
import gc
import importlib.util
import inspect
import sys
import weakref
from collections.abc import Callable
from types import ModuleType
from typing import Any, TypeAlias

import torch
import torch.distributed as dist
from torch import Tensor

from liger_autopatch import reporting
from liger_autopatch.core.selection import selection
from .queues import AgreeingQueue, SortingQueue

Optimizer: TypeAlias = Any  # This package does not import DeepSpeed.
UNKNOWN = "this release of DeepSpeed cannot be made to take every rank's gradients in one order"
_CLASSES = {
    "deepspeed.runtime.zero.stage_1_and_2": "DeepSpeedZeroOptimizer",
    "deepspeed.runtime.zero.stage3": "DeepSpeedZeroOptimizer_Stage3",
}
_REDUCE = "reduce_independent_p_g_buckets_and_remove_grads"
_EPILOGUE = "independent_gradient_partition_epilogue"
_GATHER = "pre_sub_module_backward_function"

_awaited: set[str] = set()
_stock: dict[type, Callable[..., None]] = {}
_adopted: weakref.WeakSet[Optimizer] = weakref.WeakSet()


def _has_several_ranks() -> bool:
    return dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1


def _method(owner: object, name: str, *parameters: str) -> Callable:
    method = getattr(owner, name)
    inspect.signature(method).bind(**dict.fromkeys(parameters))  # It raises TypeError for other parameters.
    return method


def _after(first: Callable[[], None], method: Callable[..., object]) -> Callable[..., object]:
    def wrapper(*args: object, **kwargs: object) -> object:
        first()
        return method(*args, **kwargs)

    return wrapper


def _hold(queue: SortingQueue, number: int, weight: Tensor, grad: Tensor | None, reduce: Callable[[], None]) -> None:
    if grad is None or not getattr(weight, "ds_grad_is_ready", True):
        return  # ZeRO takes neither of these.
    producer = torch.cuda.current_stream(grad.device) if grad.is_cuda else None

    def release() -> None:
        if producer is not None and (stream := torch.cuda.current_stream(grad.device)) != producer:
            stream.wait_stream(producer)
            grad.record_stream(stream)
        with torch.no_grad():
            reduce()

    queue.add(number, release)


def _order_stage_1_or_2(optimizer: Optimizer) -> None:
    if not (optimizer.partition_gradients or optimizer.overlap_comm):
        return  # It reduces after backward, in the order of its own lists.
    reduce, epilogue = _method(optimizer, _REDUCE, "param", "i"), _method(optimizer, _EPILOGUE)
    gradient_of, group = _method(optimizer, "get_gradient_for_reduction", "param"), optimizer.dp_process_group
    weights = [weight for weights in optimizer.bit16_groups for weight in weights]
    numbers = {id(weight): number for number, weight in enumerate(weights)}

    def held_by_all(held: list[int]) -> list[int]:
        marks = torch.zeros(len(weights), dtype=torch.int32, device="cpu")
        marks[held] = 1
        marks = marks.to(weights[held[0]].device)
        dist.all_reduce(marks, dist.ReduceOp.MIN, group)
        return marks.cpu().nonzero().flatten().tolist()

    def arrive(param: Tensor, i: int) -> None:
        _hold(queue, numbers[id(param)], param, gradient_of(param), functools.partial(reduce, param, i))

    queue = AgreeingQueue(held_by_all)
    setattr(optimizer, _REDUCE, arrive)
    setattr(optimizer, _EPILOGUE, _after(queue.flush, epilogue))


def _order_stage_3(optimizer: Optimizer) -> None:
    """Its reductions must also keep their places among the gathers, so they run just before a module's gather.

    All ranks reach those with the same gradients, because ZeRO 3's hooks run where they do in stock code.
    """
    reduce, epilogue = _method(optimizer, _REDUCE, "param"), _method(optimizer, _EPILOGUE)
    gather, queue = _method(optimizer.parameter_offload, _GATHER, "sub_module"), SortingQueue()

    def arrive(param: Any) -> None:
        _hold(queue, param.ds_id, param, param.grad, functools.partial(reduce, param))

    setattr(optimizer, _REDUCE, arrive)
    setattr(optimizer, _EPILOGUE, _after(queue.flush, epilogue))
    setattr(optimizer.parameter_offload, _GATHER, _after(queue.flush, gather))


def adopt(optimizer: Optimizer, is_stage_3: bool) -> None:
    if optimizer in _adopted or not _has_several_ranks():
        return
    _adopted.add(optimizer)
    try:
        (_order_stage_3 if is_stage_3 else _order_stage_1_or_2)(optimizer)
    except (AttributeError, TypeError) as error:
        stack = contextlib.ExitStack()
        stack.enter_context(selection.suspended())
        weakref.finalize(optimizer, stack.close)
        for kernel in reporting.selected:
            reporting.entry(type(optimizer).__module__, type(optimizer).__name__, kernel).note(UNKNOWN, calls=0)
        reporting.warn_once("zero", f"no kernel runs, since {UNKNOWN} ({error})")


def _watch_class(module: ModuleType) -> None:
    cls = getattr(module, _CLASSES[module.__name__], None)
    if cls is None or cls in _stock or not selection.is_anything_chosen():
        return
    create = _stock[cls] = cls.__init__
    is_stage_3 = module.__name__.endswith("3")

    @functools.wraps(create)
    def creating(self: object, *args: object, **kwargs: object) -> None:
        create(self, *args, **kwargs)
        adopt(self, is_stage_3)

    cls.__init__ = creating
    for existing in gc.get_objects() if _has_several_ranks() else ():  # The kernels may come after the optimizer.
        if issubclass(type(existing), cls):
            adopt(existing, is_stage_3)


def watch() -> None:
    """Adopts the optimizers that exist and those to come. It does not import DeepSpeed."""
    for name in _CLASSES:
        if sys.modules.get(name) is not None:
            _watch_class(sys.modules[name])
        elif name not in _awaited and ("deepspeed" in sys.modules or importlib.util.find_spec("deepspeed")):
            import wrapt

            _awaited.add(name)
            wrapt.register_post_import_hook(_watch_class, name)


def forget() -> None:
    while _stock:
        cls, create = _stock.popitem()
        cls.__init__ = create  # type: ignore[misc]
