import torch
import torch.nn.functional as F

from liger_autopatch import kernels
from liger_autopatch.ops.loss import statistics
from liger_autopatch.ops.loss.launchers import Head, Logits, Term
from liger_autopatch.ops.loss.softmax_kernel import Transform
from tests.ops.accuracy import Case
from tests.ops.tensors import FP16, integers, normal

ROWS, VOCABULARY, HIDDEN = (3, 11), 203, 48


def _labels(rows, width, ignored, class_weights, ignore_index=-100, **_):
    """A share of the labels is `ignored`, but never the first."""
    target = integers(width, *rows)
    dropped = torch.rand(rows) < ignored
    dropped.view(-1)[:1] = False
    labels = {"target": target.masked_fill(dropped.to(target.device), ignore_index)}
    return labels | ({"class_weight": normal(width).abs() + 0.1} if class_weights else {})


def stock_loss(logits, target, class_weight=None, **options):
    logits = logits.to(torch.promote_types(logits.dtype, torch.float32))
    leading = logits.shape[:-1]
    target = target.flatten(0, -2) if target.is_floating_point() else target.flatten().long()
    loss = F.cross_entropy(logits.flatten(0, -2), target.to(logits.device), class_weight, **options)
    return loss.view(leading) if options.get("reduction") == "none" else loss


def _in_backward(dtype, options):
    return ["_softmax_rows" if dtype == FP16 or options.get("reduction") == "none" else "_rescale"]


def cross_entropy(dtype, rows=ROWS, width=VOCABULARY, ignored=0.3, class_weights=False, **options):
    def stock(logits, **labels):
        return stock_loss(logits, **labels, **options)

    def ours(logits, target, class_weight=None):
        return kernels.cross_entropy(logits, target, weight=class_weight, **options)

    def inputs():
        logits = normal(*rows, width, dtype=dtype, deviation=3)
        return {"logits": logits} | _labels(rows, width, ignored, class_weights, **options)

    return Case(inputs, ours, stock, stock, ["_softmax_rows"], _in_backward(dtype, options), frozen=["class_weight"])


def head_inputs(dtype, rows=ROWS, width=VOCABULARY, has_bias=False):
    head = {"hidden": normal(*rows, HIDDEN, dtype=dtype), "weight": normal(width, HIDDEN, dtype=dtype, deviation=0.3)}
    return head | ({"bias": normal(width, dtype=dtype)} if has_bias else {})


def fused_loss(
    dtype, rows=ROWS, width=VOCABULARY, ignored=0.3, class_weights=False, has_bias=False, scale=1.0, softcap=None,
    **options,
):  # fmt: skip
    def stock(hidden, weight, bias=None, **labels):
        logits = F.linear(hidden, weight, bias) * scale
        return stock_loss(logits if softcap is None else torch.tanh(logits / softcap) * softcap, **labels, **options)

    def reference(hidden, weight, bias=None, **labels):
        operands = Head(bias, (Term(hidden.flatten(0, -2), weight),))
        transform = Transform(scale) if softcap is None else Transform(scale / softcap, softcap)
        logits = statistics.reference_logits(Logits(operands, transform))
        return stock_loss(logits.view(*rows, width), **labels, **options)

    return Case(
        lambda: head_inputs(dtype, rows, width, has_bias) | _labels(rows, width, ignored, class_weights, **options),
        lambda **tensors: kernels.fused_linear_cross_entropy(**tensors, scale=scale, softcap=softcap, **options),
        stock,
        reference,
        forward=["_softmax_rows"],
        backward=_in_backward(dtype, options),
        frozen=["class_weight"],
    )
