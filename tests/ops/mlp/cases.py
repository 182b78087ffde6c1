import functools

from liger_autopatch.kernels import NormVariant
from liger_autopatch.ops.activation import operation as activations
from liger_autopatch.ops.activation.kernels import ActivationVariant, GatePacking
from liger_autopatch.ops.linear.operation import NormSource, Projection
from liger_autopatch.ops.mlp import operation as mlp
from liger_autopatch.ops.norm import operation as norms
from tests.ops.accuracy import Case
from tests.ops.activation import cases as gating
from tests.ops.linear.cases import ROWS, SCALE, WIDTH, exact_layer, layer_inputs, stock_layer
from tests.ops.norm.cases import EPS, FORMULAS, exact
from tests.ops.tensors import normal


def whole_mlp(dtype, rows=ROWS, width=WIDTH, variant=None, is_normed=False, **options):
    variant = variant or ActivationVariant()
    inner = gating.WIDTH * (1 + variant.is_packed)
    sizes = dict.fromkeys(["gate", "up"] if variant.packing is GatePacking.SEPARATE else ["gate"], (width, inner))
    sizes["down"] = (gating.WIDTH, width)
    norm = norms.Norm(NormVariant(), EPS, dtype)

    def inputs():
        tensors = {"x": normal(*rows, width, dtype=dtype)}
        for name, (columns, out) in sizes.items():
            layer = layer_inputs(dtype, width=columns, out=out, **options)
            tensors |= {f"{name}_{field}": x for field, x in layer.items()}
        return tensors | ({"scale": normal(width, dtype=dtype, mean=0.5)} if is_normed else {})

    def layers(tensors):
        return [{key[len(name) + 1 :]: x for key, x in tensors.items() if key.startswith(name)} for name in sizes]

    def ours(x, scale=None, **tensors):
        *first, down = [Projection(**layer, scale=SCALE) for layer in layers(tensors)]
        if not is_normed:
            return mlp.run(variant, x, first, down, None)
        return mlp.run(variant, norms.run(norm, x, scale), first, down, NormSource(norm, x, scale, None))

    def spelled(apply_norm, apply_layer, activate, x, scale=None, **tensors):
        *first, down = layers(tensors)
        x = apply_norm(x, scale) if is_normed else x
        return apply_layer(activate(variant, *[apply_layer(x, **layer) for layer in first]), **down)

    exact_norm = functools.partial(norms.reference, exact(norm.variant))
    stock = functools.partial(spelled, FORMULAS["cast then weight"][1], stock_layer, gating.stock_gating)
    reference = functools.partial(spelled, exact_norm, exact_layer, activations.reference)
    return Case(inputs, ours, stock, reference, **gating.LAUNCHES)
