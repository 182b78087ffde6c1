"""Stock is the recurrence in fp32, rounded once. Sequences are drawn as (batch, length, ...), as projections give them.

As in a model, decays and states reach the scans in fp32 and come from, and go back to, the model's dtype.
"""

import functools
from unittest import mock

import torch

from liger_autopatch import kernels
from liger_autopatch.core import runtime
from tests.ops.accuracy import Case, listed
from tests.ops.tensors import FP32, normal

ROWS = (1, 7)
CHUNKED = {
    "forward": ["scan_prepare", "scan_forward"],
    "backward": ["scan_backward", "scan_gradients"],
}


def without_kernels(function):
    def reference(**tensors):
        with mock.patch.object(runtime, "DTYPES", ()):
            return function(**tensors)

    return reference


def documents_of(rows, starts):
    """Each row's documents begin at `starts`, moved on by the row's number."""
    tokens = torch.arange(rows[1]) - torch.arange(rows[0])[:, None]
    return torch.bucketize(tokens, torch.tensor(starts), right=True).to(normal(1).device)


def _case(function, draw, rows, state, starts, **launches):
    """If `state`, a function that draws an initial state, is given, the case also returns the final state."""

    def inputs():
        drawn = draw() | ({"initial_state": state()} if state else {})
        return drawn | ({"documents": documents_of(rows, starts)} if starts else {})

    def ours(**tensors):
        return function(**tensors, return_state=bool(state))

    return Case(inputs, ours, without_kernels(ours), without_kernels(ours), **launches)


def _in_one_dtype(function, *names):
    def narrowed(**tensors):
        wide = {
            name: tensors[name].to(torch.promote_types(tensors[name].dtype, FP32)) for name in {*names} & {*tensors}
        }
        out, *final = listed(function(**tensors | wide))
        return [out, *[state.to(out.dtype) for state in final]]

    return narrowed


def delta_rule(dtype, rows=ROWS, width=16, key=16, heads=(1, 2), decay=0.1, has_state=False, starts=(), **options):
    def draw():
        keys = {name: normal(*rows, heads[0], key, dtype=dtype, deviation=key**-0.5) for name in "qk"}
        steps = {"log_decay": -decay * normal(*rows, heads[1]).abs(), "beta": normal(*rows, heads[1]).sigmoid()}
        return keys | {"v": normal(*rows, heads[1], width, dtype=dtype)} | {n: x.to(dtype) for n, x in steps.items()}

    function = _in_one_dtype(functools.partial(kernels.delta_rule, **options), "log_decay", "initial_state")
    state = has_state and (lambda: normal(rows[0], heads[1], key, width, dtype=dtype))
    return _case(function, draw, rows, state, starts, **CHUNKED)


def ssm_scan(dtype, rows=ROWS, width=16, key=16, heads=(1, 2), decay=0.1, has_state=False, starts=(), **options):
    def draw():
        drawn = {"x": normal(*rows, heads[1], width, dtype=dtype), "dt": normal(*rows, heads[1], dtype=dtype)}
        drawn |= {name: normal(*rows, heads[0], key, dtype=dtype, deviation=key**-0.25) for name in "BC"}
        own = {name: normal(heads[1], dtype=dtype) for name in ("D", "dt_bias")}
        return drawn | own | {"A": (-decay * normal(heads[1]).exp()).to(dtype)}

    function = _in_one_dtype(functools.partial(kernels.ssm_scan, dt_softplus=True, **options), "A", "initial_state")
    state = has_state and (lambda: normal(rows[0], heads[1], width, key, dtype=dtype))
    return _case(function, draw, rows, state, starts, **CHUNKED)


def _channels_first(function, names):
    def transposing(**tensors):
        y, *rest = listed(function(**tensors | {name: tensors[name].mT for name in names if name in tensors}))
        return [y.mT.contiguous(), *rest]

    return transposing


def selective_scan(dtype, rows=ROWS, width=16, key=16, decay=0.5, has_state=False, starts=()):
    def draw():
        drawn = {name: normal(*rows, width, dtype=dtype) for name in ("x", "dt", "z")}
        drawn |= {name: normal(*rows, key, dtype=dtype) for name in "BC"}
        own = {name: normal(width, dtype=dtype) for name in ("D", "dt_bias")}
        return drawn | own | {"A": (-decay * normal(width, key).exp()).to(dtype)}

    function = _in_one_dtype(functools.partial(kernels.selective_scan, dt_softplus=True), "A", "D", "initial_state")
    state = has_state and (lambda: normal(rows[0], width, key, dtype=dtype))
    launches = {"forward": ["selective_forward"], "backward": ["selective_forward", "selective_backward"]}
    return _case(_channels_first(function, ("x", "dt", "z", "B", "C")), draw, rows, state, starts, **launches)


def causal_conv(dtype, rows=(2, 7), width=48, taps=4, has_state=False, starts=(), activation="silu", dilation=1):
    def draw():
        return {name: normal(*shape, dtype=dtype) for name, shape in shapes.items()}

    def function(**tensors):
        return kernels.causal_conv(**tensors, activation=activation, dilation=dilation)

    shapes = {"x": (*rows, width), "weight": (width, taps), "bias": (width,)}
    state = has_state and (lambda: normal(rows[0], width, (taps - 1) * dilation, dtype=dtype))
    launches = {"forward": ["conv_forward"], "backward": ["conv_backward"]}
    return _case(_channels_first(function, ("x",)), draw, rows, state, starts, **launches)
