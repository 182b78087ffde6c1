import torch
import torch.nn.functional as F

from liger_autopatch import kernels
from liger_autopatch.kernels import NormVariant
from liger_autopatch.ops.norm import operation as norms
from liger_autopatch.ops.norm import residual as residual_op
from tests.ops.accuracy import Case
from tests.ops.tensors import normal

EPS = 1e-6
ROWS, WIDTH = (3, 11), 96
LAUNCHES = {"forward": ["norm_forward"], "backward": ["norm_backward"]}


def normalised(x, eps=EPS, groups=1):
    x = x.float().unflatten(-1, (groups, x.shape[-1] // groups))
    return (x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + eps)).flatten(-2)


FORMULAS = {
    "cast then weight": (NormVariant(), lambda x, weight, eps=EPS: weight * normalised(x, eps).to(x.dtype)),
    "weight in fp32": (
        NormVariant(round_first=False),
        lambda x, weight, eps=EPS: (weight * normalised(x, eps)).to(x.dtype),
    ),
    "one plus weight": (
        NormVariant(round_first=False, weight_offset=1.0),
        lambda x, weight, eps=EPS: (normalised(x, eps) * (1.0 + weight.float())).to(x.dtype),
    ),
    "no weight": (NormVariant(), lambda x, weight, eps=EPS: normalised(x, eps).to(x.dtype)),
}


def exact(variant, eps=EPS):
    return norms.Norm(variant, eps, torch.float64)


def _inputs(dtype, rows, width, parameters, parameter_dtype=None, **others):
    return lambda: {
        "x": normal(*rows, width, dtype=dtype, mean=0.3, deviation=2),
        **{name: normal(*rows, width, dtype=other) for name, other in others.items()},
        **{name: normal(width, dtype=parameter_dtype or dtype, mean=0.5) for name in parameters},
    }


def rms_norm(dtype, rows=ROWS, width=WIDTH, formula="cast then weight", weight_dtype=None, eps=EPS):
    variant, stock = FORMULAS[formula]
    return Case(
        _inputs(dtype, rows, width, [] if formula == "no weight" else ["weight"], weight_dtype),
        lambda x, weight=None: kernels.rms_norm(x, weight, eps, variant),
        lambda x, weight=None: stock(x, weight, eps),
        lambda x, weight=None: norms.reference(exact(variant, eps), x, weight),
        **LAUNCHES,
    )


def grouped_norm(dtype, groups, rows=ROWS, width=WIDTH):
    variant = NormVariant(groups=groups)
    return Case(
        _inputs(dtype, rows, width, ["weight"]),
        lambda x, weight: kernels.rms_norm(x, weight, EPS, variant),
        lambda x, weight: weight * normalised(x, groups=groups).to(x.dtype),
        lambda x, weight: norms.reference(exact(variant), x, weight),
        **LAUNCHES,
    )


def layer_norm(dtype, rows=ROWS, width=WIDTH, parameters=("weight", "bias")):
    variant = NormVariant(round_first=False, centered=True)
    return Case(
        _inputs(dtype, rows, width, parameters),
        lambda x, **affine: kernels.layer_norm(x, eps=EPS, **affine),
        lambda x, **affine: F.layer_norm(x, (width,), eps=EPS, **affine),
        lambda x, **affine: norms.reference(exact(variant), x, **affine),
        **LAUNCHES,
    )


def gated_norm(dtype, rows=ROWS, width=WIDTH, function="silu", gate_first=False, groups=1):
    variant = NormVariant(groups=groups, gate_function=function, gate_first=gate_first)

    def stock(x, gate, weight):
        gate = getattr(F, function)(gate.float())
        if gate_first:
            return weight * normalised(x.float() * gate, groups=groups).to(dtype)
        return (weight * normalised(x, groups=groups).to(dtype) * gate).to(dtype)

    return Case(
        _inputs(dtype, rows, width, ["weight"], gate=dtype),
        lambda x, gate, weight: norms.run(norms.Norm(variant, EPS, dtype), x, weight, None, gate),
        stock,
        lambda x, gate, weight: norms.reference(exact(variant), x, weight, None, gate),
        **LAUNCHES,
    )


def residual_norm(dtype, rows=ROWS, width=WIDTH, branch_dtype=None, copy_dtype=None, has_branch=True, centered=False):
    """Outputs are the norm, the sum, and the norm's copy if it has a dtype."""
    variant = NormVariant(round_first=not centered, centered=centered)
    count = 2 if copy_dtype is None else 3

    def ours(x, weight, bias=None, branch=None):
        return residual_op.run(norms.Norm(variant, EPS, dtype), x, branch, weight, bias, copy_dtype)[:count]

    def stock(x, weight, bias=None, branch=None):
        total = x if branch is None else x + branch
        y = F.layer_norm(total, (width,), weight, bias, EPS) if centered else weight * normalised(total).to(dtype)
        return (y, total, y.to(copy_dtype or dtype))[:count]

    def reference(x, weight, bias=None, branch=None):
        total = x if branch is None else x + branch
        y = norms.reference(exact(variant), total, weight, bias)
        return (y, total, y)[:count]

    branch = {"branch": branch_dtype or dtype} if has_branch else {}
    inputs = _inputs(dtype, rows, width, ["weight", "bias"][: 1 + centered], **branch)
    return Case(inputs, ours, stock, reference, **LAUNCHES)
