"""Running a model in a wider dtype, as the reference of the accuracy rule."""

import contextlib
import copy
import functools
import itertools
import sys
from unittest import mock

import torch
from torch.utils._pytree import tree_map_only

from liger_autopatch.core.dispatch.verify import KeepingFp64
from tests.support.compare import reference_dtype

_SCANS = ("torch_chunk_gated_delta_rule", "mamba2_chunk_scan")


def precise_copy(model):
    """The same weights in the next wider dtype."""
    wide = reference_dtype(model.dtype)
    # What a model keeps narrower than its own dtype is part of its formula.
    reference = copy.deepcopy(model)._apply(lambda x: x.to(wide) if x.dtype in (model.dtype, torch.float32) else x)
    for module in reference.modules():
        # torch's grouped matmul has no fp64.
        if hasattr(getattr(module, "config", None), "_experts_implementation"):
            module.config._experts_implementation = "eager"
        # A norm casts to fp32. The first one would then round exactly as stock's does, and hide that part of its error.
        if wide == torch.float64 and "norm" in type(module).__name__.lower() and not any(module.children()):
            module.forward = functools.partial(_without_casts, module.forward)
    return reference


def _without_casts(function, *args, **kwargs):
    with KeepingFp64():
        return function(*args, **kwargs)


def _in_fp64(scan, *args, **kwargs):
    def cast(dtype, values):
        return tree_map_only(torch.Tensor, lambda x: x.to(dtype) if x.is_floating_point() else x, values)

    with KeepingFp64():
        result = scan(*cast(torch.float64, args), **cast(torch.float64, kwargs))
    return cast(args[0].dtype, result)


@contextlib.contextmanager
def exact_scans():
    """transformers' chunked scans round to fp32, where a strong decay's gradient is lost beside a token's own term."""
    modules = [module for name, module in list(sys.modules.items()) if name.startswith("transformers.models.")]
    with contextlib.ExitStack() as stack:
        for module, name in itertools.product(modules, _SCANS):
            if name in vars(module):
                stack.enter_context(mock.patch.object(module, name, functools.partial(_in_fp64, vars(module)[name])))
        yield


@contextlib.contextmanager
def fp64_tolerated():
    """A few models assume that nothing is wider than fp32: in a router, a sum of experts, a mask's lowest value."""
    stock_linear, stock_full, stock_index_add_ = torch.nn.functional.linear, torch.full, torch.Tensor.index_add_
    stock_softmax = torch.nn.functional.softmax

    def linear(input, weight, bias=None):
        return stock_linear(input.double() if weight.dtype == torch.float64 else input, weight, bias)

    def full(size, fill_value, **options):
        if isinstance(fill_value, float) and fill_value == torch.finfo(torch.float64).min:
            options.setdefault("dtype", torch.float64)
        return stock_full(size, fill_value, **options)

    def softmax(input, *args, dtype=None, **options):
        if (input.dtype, dtype) == (torch.float64, torch.float32):  # A wholly masked row would become NaN.
            input = input.clamp(min=torch.finfo(dtype).min)
        return stock_softmax(input, *args, dtype=dtype, **options)

    def index_add_(total, dim, index, source, **options):
        return stock_index_add_(total, dim, index, source.to(total.dtype), **options)

    with (
        mock.patch.object(torch.nn.functional, "linear", linear),
        mock.patch.object(torch.nn.functional, "softmax", softmax),
        mock.patch.object(torch, "full", full),
        mock.patch.object(torch.Tensor, "index_add_", index_add_),
        exact_scans(),
    ):
        yield
