"""`LIGER_VERIFY`: compares a kernel with stock on copies of a call's inputs, measuring both against a wider dtype."""

from __future__ import annotations

import contextlib
import copy as copying
from collections.abc import Callable
from typing import Any, TypeAlias

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from liger_autopatch import reporting
from liger_autopatch.core import _torch
from liger_autopatch.core.module_copy import ModuleCopier
from liger_autopatch.core.runtime import DTYPES, KernelError, Unsupported, matmul_dtype
from liger_autopatch.core.tracing import quantised
from liger_autopatch.core.trees import map_leaves, tensors_in
from liger_autopatch.core.validation.accuracy import TWO_TERMS, relative_errors
from . import checking
from .health import Health
from .scope import Args, Kwargs

Function: TypeAlias = Callable[..., object]
_NO_MEMORY = reporting.harmless(f"{reporting.NOT_VERIFIED}, for lack of memory")


class WrongResult(Exception):
    """The kernel's error is more than twice stock's."""


class _WithoutDropout(TorchFunctionMode):
    """Turns dropout off. Its mask depends on the dtype, so the wider reference would draw another."""

    def __torch_function__(
        self, func: Function, types: object, args: Args = (), kwargs: Kwargs | None = None
    ) -> object:
        if func is F.scaled_dot_product_attention and kwargs and "dropout_p" in kwargs:
            kwargs = {**kwargs, "dropout_p": 0.0}
        return args[0] if func in (F.dropout, torch.dropout) else func(*args, **(kwargs or {}))


class KeepingFp64(TorchFunctionMode):
    """Ignores casts down to fp32. They would give the reference stock's errors, so an exact kernel would look wrong."""

    def __torch_function__(
        self, func: Function, types: object, args: Args = (), kwargs: Kwargs | None = None
    ) -> object:
        if func in (F.softmax, torch.softmax, Tensor.softmax) and kwargs and args[0].dtype == torch.float64:
            kwargs = {name: value for name, value in kwargs.items() if name != "dtype"}
        result = func(*args, **(kwargs or {}))
        is_cast = func in (Tensor.float, Tensor.to, Tensor.type) and getattr(result, "dtype", None) == torch.float32
        # Integers are widened too, since positions may go into a matmul with frequencies that have stayed in fp64.
        return args[0].double() if is_cast and args[0].dtype not in DTYPES else result


class _ArgumentCopier(ModuleCopier):
    """Copies arguments without the user's autograd graph and hooks, and widens them if `dtype` is given."""

    def __init__(self, dtype: torch.dtype | None, differentiable: bool) -> None:
        super().__init__()
        self.dtype, self.differentiable = dtype, differentiable
        self.leaves: list[Tensor] = []

    def __call__(self, value: Any) -> Any:
        if isinstance(value, nn.Module):
            return self.copy(value)
        if type(value) not in (Tensor, nn.Parameter):
            return value
        copy = value.clone() if value.is_inference() else value.detach()
        if self.dtype is not None and value.dtype in DTYPES:
            copy = copy.to(self.dtype)
        if value.requires_grad and self.differentiable:
            self.leaves.append(copy.requires_grad_())
        return copy

    def _own(self, state: object) -> object:
        """A layer may update its state as it runs, as an observer or a spectral norm does."""
        return self(state.detach().clone() if type(state) is Tensor and not state.requires_grad else state)

    def copy(self, module: nn.Module, substitute: nn.Module | None = None) -> nn.Module:
        """A quantised layer has no wider matmul, so the reference uses its dequantised weight."""
        return super().copy(module, substitute if self.dtype is None else quantised.as_plain(module))

    def edit(self, module: nn.Module, state: dict) -> None:
        state.update({name: self._own(x) for name, x in state.items() if isinstance(x, Tensor)})
        for table, make in (("_parameters", self), ("_buffers", self._own)):
            state[table] = {name: make(x) for name, x in state[table].items()}
        state[_torch.COMPILED_CALL] = None
        state.pop("forward", None)
        if self.dtype == torch.float64 and hasattr(module, "has_gate"):  # The grouped matmul has no fp64.
            state["config"] = copying.copy(module.config)
            vars(state["config"])["_experts_implementation_internal"] = "eager"


def _results(
    function: Function, args: Args, differentiable: bool, dtype: torch.dtype | None = None
) -> list[Tensor | None]:
    """Returns the outputs, and then the gradients of a fixed random combination of them."""
    copies = _ArgumentCopier(dtype, differentiable)
    outputs = tensors_in(function(*map_leaves(args, copies)))
    ends = [y for y in outputs if y.requires_grad]
    if not ends or not copies.leaves:
        return [*outputs]
    generator = torch.Generator(ends[0].device).manual_seed(0)
    # Every dtype holds these values exactly.
    seeds = [
        torch.randint(1, 17, y.shape, generator=generator, device=y.device).sub(8.5).div(8).to(y.dtype) for y in ends
    ]
    return [*[y.detach() for y in outputs], *torch.autograd.grad(ends, copies.leaves, seeds, allow_unused=True)]


def _first_floats(args: Args) -> Tensor:
    """The data whose dtype the kernel works in. For a lookup of token ids, that is the module's weight."""
    given = [x for x in tensors_in(args) if x.is_floating_point()]
    return given[0] if given else next(args[0].parameters())


def _compare(
    health: Health, kernel: Function, stock: Function, args: Args, differentiable: bool, is_scan: bool
) -> None:
    """A scan's reference is always fp64, since stock's scans use fp32 and lose the gradient of a strong decay."""
    entry, first = health.entry, _first_floats(args)
    ours, theirs = _results(kernel, args, differentiable), _results(stock, args, differentiable)
    with _torch.disable_autocast():
        is_narrow = first.dtype != torch.float32 or any(x is not None and x.dtype != torch.float32 for x in theirs)
        wide = torch.float32 if is_narrow and not is_scan else torch.float64
        with contextlib.nullcontext() if wide == torch.float32 else KeepingFp64():
            exact = _results(stock, args, differentiable, wide)
    if len(ours) != len(theirs):
        raise WrongResult(f"{len(ours)} results and gradients against stock's {len(theirs)}")
    for index, compared in enumerate(zip(ours, theirs, exact, strict=True)):
        error, stock_error = relative_errors(*compared)
        entry.max_error = max(entry.max_error or 0.0, min(error, torch.finfo(torch.float32).max))
        # Stock may be exact by luck, or because its own casts make the reference no wider. Then allow rounding.
        dtype = torch.float32 if compared[1] is None else compared[1].dtype
        if compared[1] is not None and compared[1].numel() < 64:
            dtype = matmul_dtype(first)
        rounding = torch.finfo(dtype).eps * (8 if dtype == torch.float32 else 0.5)
        if error > max(2 * stock_error, rounding, TWO_TERMS * (is_scan and is_narrow)):
            raise WrongResult(f"result {index} has error {error:.1e}, stock's is {stock_error:.1e}")


def is_due(health: Health) -> bool:
    """Calls without gradients, as in evaluation or a reentrant checkpoint's first pass, do not use up the checks."""
    done = health.verified_with_gradients if torch.is_grad_enabled() else health.verified
    return done < reporting.settings.verify


def check(health: Health, kernel: Function, stock: Function, args: Args, is_scan: bool = False) -> None:
    """Raises WrongResult if they differ. It leaves the user's gradients, hooks and random state as they were."""
    cuda = [x.device for x in tensors_in(args) if x.is_cuda][:1]
    if checking.is_on() or (cuda and torch.cuda.is_current_stream_capturing()):
        return
    entry, differentiable = health.entry, torch.is_grad_enabled()
    with contextlib.ExitStack() as stack:
        stack.enter_context(torch.inference_mode(False))
        stack.enter_context(torch.set_grad_enabled(differentiable))
        stack.enter_context(torch.random.fork_rng(cuda))
        # These hooks keep an enclosing checkpoint from seeing what is saved here.
        stack.enter_context(torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda x: x))
        stack.enter_context(_WithoutDropout())
        stack.callback(torch.set_autocast_cache_enabled, torch.is_autocast_cache_enabled())
        torch.set_autocast_cache_enabled(False)
        parts = stack.enter_context(checking.against_stock())
        try:
            _compare(health, kernel, stock, args, differentiable, is_scan)
        except (Unsupported, KernelError):
            return  # The real call will raise this too, and report it.
        except WrongResult:
            entry.verified_calls += 1
            raise
        except torch.OutOfMemoryError:
            entry.note(_NO_MEMORY)
        except Exception as error:  # Weights may be offloaded or sharded until their own module is called.
            entry.note(reporting.with_cause(reporting.NOT_VERIFIED, error))
        else:
            entry.verified_calls += 1
            for part in parts if entry.max_error is not None else ():
                part.max_error = max(part.max_error or 0.0, entry.max_error or 0.0)
    health.verified += 1
    health.verified_with_gradients += differentiable
