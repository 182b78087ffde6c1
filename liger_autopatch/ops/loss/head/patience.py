"""Pauses the deferral of a model's logits if its script always reads them in full, and retries with back-off."""

from __future__ import annotations

import weakref

import torch
from torch import nn

from liger_autopatch.core import _torch

PATIENCE = 3  # Deferral pauses after this many calls in a row whose logits were read in full.
FIRST_REST, LONGEST_REST = 16, 1024  # A pause lasts this many calls, and doubles each time that a retry fails.
RESTING = "its full logits are read at every call, so they are no longer deferred"


class Patience:
    def __init__(self) -> None:
        self.reads, self.rested, self.rest = 0, 0, FIRST_REST

    def defers_next_call(self) -> bool:
        """A pause changes the rounding, so there is none under deterministic algorithms."""
        if self.reads < PATIENCE or torch.are_deterministic_algorithms_enabled():
            return True
        self.rested += 1
        if self.rested <= self.rest:
            return False
        self.rested, self.rest = 0, min(2 * self.rest, LONGEST_REST)
        return True

    def note_outcome(self, fused: bool) -> None:
        self.reads, self.rest = (0, FIRST_REST) if fused else (self.reads + 1, self.rest)


_by_module: dict[int, tuple[Patience, Patience]] = {}


def patience_with(module: nn.Module) -> Patience:
    """Calls with gradients and without are judged apart: a model may be its own teacher."""
    shared = _torch.shared_by_replicas(module)
    if id(shared) not in _by_module:
        _by_module[id(shared)] = Patience(), Patience()
        weakref.finalize(shared, _by_module.pop, id(shared), None)
    return _by_module[id(shared)][torch.is_grad_enabled()]
