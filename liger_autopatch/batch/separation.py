"""The evidence that a body kept its documents apart, gathered while it runs on one row of real tokens."""

from __future__ import annotations

from dataclasses import dataclass

# The keyword by which such a body's scans and convolutions get each token's document. Its layers hand it on.
DOCUMENTS = "liger_documents"


@dataclass
class Separation:
    tokens: int  # in the row
    masks: int = 0  # that transformers built for the row, each keeping the documents apart
    attentions: int = 0  # calls of an attention function under such a mask
    problem: str | None = None  # the first mask or attention call that could not be vouched for

    def doubt(self, reason: str) -> None:
        self.problem = self.problem or reason
