"""Finds the padded positions that a model's head reads, and counts the skipped ones for the report."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from typing import Protocol, TypeAlias

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from liger_autopatch import reporting
from liger_autopatch.batch.mask import recipe_of
from liger_autopatch.batch.padding import Padding
from liger_autopatch.batch.structure import Structure
from liger_autopatch.core import _torch
from liger_autopatch.core.dispatch.health import Health
from liger_autopatch.core.dispatch.patched import PatchedFunction
from liger_autopatch.core.dispatch.scope import Args, Kwargs
from liger_autopatch.integrations.sharding import FSDP, is_defined_in
from liger_autopatch.layer.plan import LayerPlan, LayerPlans

IGNORED = -100
REACHES_PADDING = "a gradient reaches its padded positions"
# Given the mask's shape, the model's arguments and the padding token's id, this finds the positions that a head reads.
Reads: TypeAlias = Callable[[torch.Size, Mapping[str, object], int | None], Tensor]


def _for_each_token(arguments: Mapping[str, object], name: str, shape: torch.Size) -> Tensor | None:
    value = arguments.get(name)
    return value.cpu() if isinstance(value, Tensor) and value.shape == shape else None


def labelled(shape: torch.Size, arguments: Mapping[str, object], pad_id: int | None) -> Tensor:
    labels = _for_each_token(arguments, "labels" if arguments.get("shift_labels") is None else "shift_labels", shape)
    return torch.zeros(shape, dtype=torch.bool, device="cpu") if labels is None else labels != IGNORED


def before_labelled(shape: torch.Size, arguments: Mapping[str, object], pad_id: int | None) -> Tensor:
    """A causal model predicts the next position's label, unless the labels come shifted."""
    has_label = labelled(shape, arguments, pad_id)
    return F.pad(has_label[:, 1:], (0, 1)) if arguments.get("shift_labels") is None else has_label


def first_column(shape: torch.Size, arguments: Mapping[str, object], pad_id: int | None) -> Tensor:
    return (torch.arange(shape[1], device="cpu") == 0).expand(shape)


def last_token(shape: torch.Size, arguments: Mapping[str, object], pad_id: int | None) -> Tensor:
    """A classifier on a decoder finds its last token by the ids, which need not agree with the mask."""
    ids, columns = _for_each_token(arguments, "input_ids", shape), torch.arange(shape[1], device="cpu")
    if ids is None or pad_id is None:
        return (columns == shape[1] - 1).expand(shape)
    return columns == (columns * (ids != pad_id)).argmax(1, keepdim=True)


def needed_by(heads: Iterable[Reads], real: Tensor, arguments: Mapping[str, object], pad_id: int | None) -> Tensor:
    for reads in heads:
        real = real | reads(real.shape, arguments, pad_id)
    return real


class SharedPrefixes(Protocol):
    """What `backward.py` needs from `batch/sharing/`."""

    def batch_for_split(
        self, patched: PatchedFunction, plans: LayerPlans, plan: LayerPlan, args: Args, kwargs: Kwargs
    ) -> PaddedBatch | None:
        """The batch with its prefixes shared, if this layer's call is proven to allow that."""

    def count_use(self) -> None: ...

    def note_split(self, layer: nn.Module, result: object, reason: str | None) -> None: ...


class PaddedBatch(Padding):
    def __init__(
        self, real: Tensor, needed: Tensor, device: torch.device, health: Health, is_worth_splitting: bool
    ) -> None:
        super().__init__(real, needed, device)
        self.health = health
        self.is_worth_splitting = is_worth_splitting  # It is True if skipping in backward alone would save time.
        self.reason: str | None = None  # the reason why a layer kept its padding
        self.is_skipped = False
        self.awaits_rerun = False  # A reentrant checkpoint decides in backward, and the call is counted only then.
        self.sharing: SharedPrefixes | None = None
        self.feeds_decoder = False  # It is an encoder's batch, and the same model call goes on to a decoder.

    def fits(self, structure: Structure) -> bool:
        """Whether this mask can be moved to the flat row."""
        return structure.padding is self

    def watch_hooks(self, x: Tensor) -> None:
        if x.requires_grad:
            x.register_hook(lambda _: None).remove()  # This makes the table that later hooks go into.
            self.hook_tables.append(_torch.gradient_hooks_of(x))  # type: ignore[arg-type]

    def is_known_to_be_zero(self, grad: Tensor) -> bool:
        """A hook could edit `grad` through `.data`, which leaves no trace. FSDP's hooks only gather weights."""
        hooks = [hook for table in self.hook_tables for hook in table.values()]
        return all(is_defined_in(hook, FSDP) for hook in hooks) and super().is_known_to_be_zero(grad)

    def count_skipped(self, in_forward: bool) -> None:
        if not self.is_skipped:
            entry, self.is_skipped = self.health.entry, True
            reporting.has_news |= not entry.skipped_tokens
            entry.skipped_tokens += len(self.skipped)
            entry.uncomputed_tokens += len(self.skipped) * in_forward
        if self.awaits_rerun:
            self.awaits_rerun = False
            self.health.count_kernel()

    def note_kept(self, reason: str) -> None:
        self.reason = reason
        if self.awaits_rerun:
            self.awaits_rerun = False
            self.health.count_stock(reason)

    def count_differentiated(self) -> None:
        """A gradient has reached the padding after all."""
        entry = self.health.entry
        entry.note(REACHES_PADDING)
        if self.is_skipped:
            entry.skipped_tokens, self.is_skipped = max(entry.skipped_tokens - len(self.skipped), 0), False


def batch_of(args: Args, kwargs: Kwargs) -> PaddedBatch | None:
    """A layer on another device, as under a `device_map`, has none, since the batch's indices are not there."""
    for value in (*args[2:], *kwargs.values()):
        if (recipe := recipe_of(value)) is not None and isinstance(batch := recipe.structure.padding, PaddedBatch):
            return batch if value.device == batch.real.device else None
    return None
