"""Flash attention without our kernel, also on a flat row: as stock code, or as its formula where that cannot run."""

from __future__ import annotations

import contextlib
import functools

from torch import Tensor, nn

from liger_autopatch.batch import varlen
from liger_autopatch.batch.mask import MaskRecipe, plain, recipe_of
from liger_autopatch.core.dispatch import checking
from liger_autopatch.core.dispatch.patched import PATCHED
from liger_autopatch.core.dispatch.scope import Args, Kwargs
from liger_autopatch.integrations import flash
from . import operation
from .flash_formula import Attention, FlashArguments, FlashFormula, packing_arguments

_WITHOUT_DROPOUT = FlashFormula(has_window=True, has_softcap=True, has_sinks=True)


def in_rows(attend: Attention, recipe: MaskRecipe | None, args: Args, kwargs: Kwargs) -> tuple[Tensor, None]:
    """Flash cannot be told a flat row's mask, so its tokens are first put back into the batch's rows."""
    module, q, k, v, mask, *others = args
    if recipe is None or (rows := recipe.structure.in_rows) is None or rows.padding is None:
        return attend(module, q, k, v, plain(mask), *others, **kwargs)
    q, k, v = (rows.padding.fill(x, 2) for x in (q, k, v))
    mask = recipe.flash and recipe.flash.real.to(q.device)
    return rows.padding.take(attend(module, q, k, v, mask, *others, **kwargs)[0]), None


def _formula(names: tuple[str, ...], args: Args, kwargs: Kwargs) -> tuple[Tensor, None]:
    given = FlashArguments.of(names, args, kwargs)
    reach = _WITHOUT_DROPOUT.reach(given)

    def attend(module: nn.Module, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None) -> tuple[Tensor, None]:
        (rows, _, queries, size), keys = q.shape, k.shape[2]
        if mask is not None:
            ranges = varlen.under_padding(mask, queries, reach).ranges
        elif packing := varlen.packing_of(packing_arguments(kwargs), rows, queries, q.device):
            ranges = packing.ranges(reach)
        else:
            ranges = varlen.unmasked(rows, queries, keys, reach, q.device)
        return operation.reference(_WITHOUT_DROPOUT.options(given, size), q, k, v, ranges, given.s_aux), None

    return in_rows(attend, recipe_of(args[4]), args[:5], {})


def flash_as_formula() -> contextlib.AbstractContextManager[None]:
    """Lets code that runs against stock do so on a CPU or in a wide dtype, neither of which flash's kernels take."""
    functions = [x for x in list(PATCHED.values()) if x.module == flash.MODULE and flash.is_flash(x.stock)]
    return checking.substituting({x: functools.partial(_formula, x.names) for x in functions})
