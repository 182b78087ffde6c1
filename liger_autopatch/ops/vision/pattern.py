"""What the patterns of `vision` have in common."""

from __future__ import annotations

from liger_autopatch.core.dispatch.patched import PatchedFunction
from liger_autopatch.core.dispatch.plans import Finder, OwnPlan, Replacement


class VisionPattern(OwnPlan, Replacement):
    """Each function gets an instance of its own, which counts the calls in that function's row of the report."""

    kernel, kernels, helps_decoding = "vision", ("vision",), False
    formula: str  # It is what the report says has replaced the stock code.

    def finder(self, patched: PatchedFunction) -> Finder:
        own = type(self)()
        own.pattern, own.health = self, patched.health(self.kernel)
        own.health.entry.formula = self.formula
        return own
