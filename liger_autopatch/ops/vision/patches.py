"""A 3D convolution that covers its whole input, as a patch embedding does: `y = x.flatten(1) @ w.flatten(1).T + b`.

The number of patches changes with every batch, and cuDNN builds a plan for each new shape. A matmul needs none.
"""

from __future__ import annotations

import torch.nn.functional as F
from torch import Tensor, nn

from liger_autopatch.core import runtime
from liger_autopatch.core.dispatch.patched import PatchedFunction
from liger_autopatch.core.dispatch.plans import Replacement
from liger_autopatch.core.dispatch.scope import Args, Kwargs
from .pattern import VisionPattern


class PatchEmbeddingPattern(VisionPattern):
    formula = "a convolution over whole patches, as a matmul"

    def claims(self, patched: PatchedFunction, module: nn.Module) -> bool:
        return type(module) is nn.Conv3d

    def find(self, args: Args, kwargs: Kwargs) -> Replacement | None:
        module, x = args
        is_plain = (module.padding, module.dilation, module.groups) == ((0, 0, 0), (1, 1, 1), 1)
        is_whole = isinstance(x, Tensor) and x.ndim == 5 and x.shape[1:] == module.weight.shape[1:]
        return self if is_plain and is_whole else None

    def run(self, module: nn.Conv3d, x: Tensor) -> Tensor:  # type: ignore[override]
        runtime.require_launchable(x, module.weight, module.bias)
        return F.linear(x.flatten(1), module.weight.flatten(1), module.bias)[:, :, None, None, None]
