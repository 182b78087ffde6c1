"""Wraps a model that is given a padding mask, and chooses at each call how its layers will skip the padding."""

from __future__ import annotations

import functools
import itertools
import weakref
from collections.abc import Hashable, Sequence
from numbers import Number

import numpy as np
import torch
from torch import Tensor, nn

from liger_autopatch.batch.padding import has_holes
from liger_autopatch.core import recompute, runtime
from liger_autopatch.core.dispatch.health import Health
from liger_autopatch.core.dispatch.patched import PatchedFunction
from liger_autopatch.core.dispatch.plans import Pattern, Proceed, Wrapper
from liger_autopatch.core.dispatch.scope import Args, Kwargs, running
from liger_autopatch.core.runtime import Declined, Unsupported
from liger_autopatch.core.selection import selection
from liger_autopatch.core.tracing.probe import Probe
from liger_autopatch.integrations import bodies, flash
from liger_autopatch.integrations.models import is_model_class
from liger_autopatch.integrations.peft import has_lora
from liger_autopatch.layer import checkpoint
from liger_autopatch.layer.arguments import ENCODER_STATES
from liger_autopatch.layer.pattern import LayerPattern
from liger_autopatch.ops.attention.mask_pattern import CURRENT_PADDING
from liger_autopatch.reporting import harmless
from . import dry_run, media
from .backward import NO_BACKWARD
from .batch import PaddedBatch, before_labelled, labelled, needed_by
from .callers import Root, find_root
from .checkpoints import FlatInputs, MasksNotSaved, SameMasks
from .skipping import LayerStep, Skipping, current

LEAST_SHARE = 0.05  # Padding is skipped only if it is at least this share of the batch.
# Adapters multiply a model's modules, and so the CPU's work. Each pair is for a model without them, and with them.
LEAST_TOKENS = 128, 512  # Skipping costs the CPU 1.5 or 5 ms, and must leave out this many tokens to repay that.
# To skip in backward alone, each layer's Python runs twice, in 8 or 13 ms on a slow CPU. An H200 takes that long for a
# layer once the batch's tokens, times the square of the model's width, reach this.
LEAST_WORK_IN_BACKWARD = 6e10, 10e10
LEAST_SHARE_IN_BACKWARD = 0.25
MOST_DRY_RUNS = 32  # A model that changes at every call is left alone.
IRREGULAR_MASK = "its mask has holes, or other values than 0 and 1"
CUT_LABELS = "its labels are cut to fit logits_to_keep, so forward computes the padding"
_CHANGING = "its settings keep changing"
_TOO_SMALL = harmless("the batch has too little padding to gain from it")


def _kind(name: str, value: object, shape: torch.Size) -> Hashable:
    """Calls whose arguments have the same kinds share a dry run."""
    if isinstance(value, Tensor):
        return value.ndim, value.is_floating_point(), value.shape[:2] == shape
    if isinstance(value, dict | list | tuple):  # It may hold media in one call, and none in the next.
        return media.outline_of(value)
    is_setting = isinstance(value, Number | str | slice) and name != "num_items_in_batch"
    return repr(value) if is_setting else type(value).__name__


def _has_cut_labels(arguments: Kwargs, mask: Tensor) -> bool:
    """ms-swift cuts them to fit `logits_to_keep`, at another column in each batch. No short batch stands for that."""
    labels, kept = arguments.get("labels"), arguments.get("logits_to_keep")
    return isinstance(labels, Tensor) and labels.shape != mask.shape and (isinstance(kept, Tensor) or bool(kept))


class _ProofCache:
    """The results of one model's dry runs. It holds no reference to the model."""

    def __init__(self) -> None:
        self.proofs: dict[Hashable, dry_run.Proof | str] = {}
        self.names: set[str] = set()  # Only attributes that the dry runs' code names can change a proof.
        self.returning_padding: set[Hashable] = set()  # These kinds of call are not worth a fingerprint.

    def find(self, root: Root, model: nn.Module, mask: Tensor) -> dry_run.Proof | str:
        if root.arguments.get("attention_mask") is not mask:
            return "the mask that it is given is not the one that its layers get"
        if _has_cut_labels(root.arguments, mask):
            return CUT_LABELS if root.keeps_only_loss else dry_run.RETURNS_PADDING
        kinds = [(name, _kind(name, value, mask.shape)) for name, value in root.arguments.items()]
        kind = id(model), root.keeps_only_loss, bodies.settings_of(model.config), *kinds
        if kind in self.returning_padding:
            return dry_run.RETURNS_PADDING

        def key() -> Hashable:
            return kind, bodies.fingerprint(root.model, self.names), selection.revision

        proof = self.proofs.get(key())
        if proof is None or (isinstance(proof, dry_run.Proof) and not proof.holds()):
            if len(self.proofs) >= MOST_DRY_RUNS:
                return _CHANGING
            proof = dry_run.prove(root, model, self.names)
            self.proofs[key()] = proof
            if proof == dry_run.RETURNS_PADDING:
                self.returning_padding.add(kind)
        return proof

    def complete(self, proof: dry_run.Proof, root: Root, model: nn.Module, batch: PaddedBatch) -> Sequence[LayerStep]:
        """The proven steps of a call with media, which has reached its first layer. It may raise Declined."""
        known, outline = proof.by_outline, media.outline(root.model)
        assert known is not None
        whole = known.get(outline)
        if whole is None or not whole.holds():
            is_full = len(known) >= MOST_DRY_RUNS
            found = _CHANGING if is_full else dry_run.prove(root, model, self.names, is_at_layer=True)
            found = found if isinstance(found, str) else found._replace(by_outline=known)
            self.proofs.update({key: found for key, old in self.proofs.items() if old is proof})
            if isinstance(found, str):
                raise Declined(found)
            whole = known[outline] = found
        if whole.heads != proof.heads or whole.steps[0].layer != proof.steps[0].layer or not whole.covers(batch):
            raise Declined("it reads other positions when it is given images or audio")
        return whole.steps


class ModelPlan(Wrapper):
    kernel = "unpad"
    formula = "layers on one row of real tokens"

    def __init__(self, patched: PatchedFunction, layers: LayerPattern) -> None:
        self.names, self.layers = patched.names[1:], layers
        self.proofs: weakref.WeakKeyDictionary[nn.Module, _ProofCache] = weakref.WeakKeyDictionary()

    def call(self, proceed: Proceed, args: Args, kwargs: Kwargs) -> object:
        arguments = dict(zip(self.names, args[1:], strict=False), **kwargs)
        mask, outer = arguments["attention_mask"], (current.is_in_model, current.mask, current.skipping)
        has_mask = type(mask) is Tensor and mask.ndim == 2
        is_generating = any(arguments.get(name) is not None for name in bodies.CACHE_NAMES)
        is_decoder = arguments.get(ENCODER_STATES) is not None
        # With `encoder_outputs`, no layer runs on the tokens that the mask describes.
        if is_generating or arguments.get("encoder_outputs") is not None:
            return proceed(args, kwargs)
        if outer[0] and (mask is outer[1] or not has_mask or is_decoder):
            return proceed(args, kwargs)
        tokens = [x for name in ("input_ids", "inputs_embeds") if isinstance(x := arguments.get(name), Tensor)]
        self.health.entry.tokens += mask.numel() if has_mask else sum(x.shape[:2].numel() for x in tokens)
        batch, skipping = self._prepare(args[0], arguments) if has_mask else (None, None)
        try:
            current.is_in_model, current.mask = True, mask
            CURRENT_PADDING.set(batch)
            current.skipping = skipping or current.skipping
            result = proceed(args, kwargs)
        finally:
            current.is_in_model, current.mask, current.skipping = outer
        if skipping is not None and 0 < skipping.at < len(skipping.steps):
            raise RuntimeError(f"{self.health.entry.name} has left out some layers. Add -unpad to LIGER_KERNELS.")
        if batch is not None and batch.is_skipped:
            self.health.count_kernel()
            if batch.reason is not None:
                self.health.entry.note(batch.reason)
        elif batch is not None and batch.reason == NO_BACKWARD and _will_run_again(args[0]):
            batch.awaits_rerun = True
        elif batch is not None:
            self.health.count_stock(batch.reason or "its layers do not get a mask that transformers built")
        return result

    def _prepare(self, model: nn.Module, arguments: Kwargs) -> tuple[PaddedBatch | None, Skipping | None]:
        mask = arguments["attention_mask"]
        try:
            real = self._real_tokens(model, mask)
        except Unsupported as reason:
            self.health.count_stock(str(reason))
            return None, None
        root = find_root()
        proof = self._proof(root, model, mask)
        # Without a proof this is a guess at where gradients will come, and a wrong one only costs time.
        feeds_decoder = bodies.encoder_of(model) is not None
        heads = proof.heads if proof else () if feeds_decoder else (labelled, before_labelled)
        pad_id = bodies.text_setting(model, "pad_token_id")
        needed = needed_by(heads, real, root.arguments if root else arguments, pad_id)
        is_worth_splitting = _is_worth_splitting(model, needed)
        if not (is_worth_splitting or (proof is not None and _has_enough_padding(model, needed))):
            self.health.count_stock(_TOO_SMALL)
            return None, None
        checkpoint.install_dispatcher()
        batch = PaddedBatch(real, needed, mask.device, self.health, is_worth_splitting)
        if proof is not None and not proof.covers(batch):
            batch.reason, proof = "its convolutions or scans read the padding before a token that is needed", None
        batch.feeds_decoder, batch.redraws_with_bias = feeds_decoder, proof is not None and proof.makes_bias
        skipping = proof and Skipping(batch, proof.steps, self.layers)
        if root and skipping and proof and proof.by_outline is not None:
            skipping.find_steps = functools.partial(self.proofs[root.model].complete, proof, root, model, batch)
        return batch, skipping

    def _proof(self, root: Root | None, model: nn.Module, mask: Tensor) -> dry_run.Proof | None:
        if root is None:
            found: dry_run.Proof | str = "its `forward` is called directly, so forward computes the padding"
        elif getattr(root.model, "_is_replica", False):  # DataParallel's replicas are new at every step.
            found = dry_run.RETURNS_PADDING
        else:
            found = self.proofs.setdefault(root.model, _ProofCache()).find(root, model, mask)
        if isinstance(found, str):
            self.health.entry.note(found)
            return None
        return found

    def _real_tokens(self, model: nn.Module, mask: Tensor) -> Tensor:
        require_flat_rows(model, mask, self.health)
        if runtime.THRESHOLDS and mask.numel() <= least_tokens(model):
            raise Declined(_TOO_SMALL)
        copy = mask.detach().cpu()  # This waits for the GPU, as stock does when it builds its mask.
        values = (copy.float() if copy.is_floating_point() else copy).numpy()
        real = torch.from_numpy(values != 0)
        if not values.any() or not _has_enough_padding(model, real):
            raise Declined(_TOO_SMALL)
        if (values != real.numpy()).any() or has_holes(real):
            raise Declined(IRREGULAR_MASK)
        return real


def _will_run_again(model: nn.Module) -> bool:
    """For a call whose layers had no gradients: whether that was a reentrant checkpoint's first run."""
    is_checkpointed = (getattr(module, "gradient_checkpointing", False) for module in model.modules())
    return torch.is_grad_enabled() and model.training and any(is_checkpointed)


def require_flat_rows(model: nn.Module, tokens: Tensor, health: Health) -> None:
    """Raises Unsupported if no layer could run on a flat row. `tokens` is any tensor on the batch's device."""
    backend = getattr(getattr(model, "config", None), "_attn_implementation", None)
    if health.failure is not None:
        raise Declined(health.failure)
    if "attention" not in running.scope.kernels:
        raise Declined("it needs attention to be selected too")
    if backend not in ("sdpa", "eager") and not flash.is_chosen(backend):
        raise Declined(f"its attention is {backend}, which was chosen for it")
    if not tokens.is_cuda and not (runtime.INTERPRETED and tokens.is_cpu):
        raise Declined(runtime.NOT_ON_GPU)
    if tokens.is_cuda and torch.cuda.is_current_stream_capturing():
        raise Declined("a CUDA graph is being captured, and its shapes are fixed")
    if recompute.current_region() is not None:
        raise Declined("the whole model is checkpointed, and both of its runs must be alike")
    runtime.require_eager()


def least_tokens(model: nn.Module) -> int:
    return LEAST_TOKENS[_has_adapters(model)] if runtime.THRESHOLDS else 1


def _count_skipped(needed: Tensor) -> int:
    return needed.numel() - int(np.count_nonzero(needed.numpy()))


def _has_adapters(model: nn.Module) -> bool:
    """PEFT marks only the whole model, so for a body that is called alone, look for adapters in its first layer."""
    return "peft_config" in vars(model) or any(map(has_lora, itertools.islice(model.modules(), 8)))


def _has_enough_padding(model: nn.Module, needed: Tensor) -> bool:
    return _count_skipped(needed) >= max(LEAST_SHARE * needed.numel(), least_tokens(model))


def _is_worth_splitting(model: nn.Module, needed: Tensor) -> bool:
    if not runtime.THRESHOLDS:
        return _has_enough_padding(model, needed)
    work = needed.numel() * (bodies.text_setting(model, "hidden_size") or 0) ** 2
    is_large = work >= LEAST_WORK_IN_BACKWARD[_has_adapters(model)]
    return is_large and _count_skipped(needed) >= LEAST_SHARE_IN_BACKWARD * needed.numel()


class UnpadPattern(Pattern):
    kernels = ("unpad",)
    replaces = probes = helps_decoding = False

    def __init__(self, layers: LayerPattern) -> None:
        self.layers = layers
        checkpoint.wrappers += FlatInputs(), MasksNotSaved(), SameMasks()

    def claims(self, patched: PatchedFunction, module: nn.Module) -> bool:
        return is_model_class(type(module)) and "attention_mask" in patched.names

    def signature(self, args: Args, kwargs: Kwargs) -> None:
        return None

    def recognise(self, patched: PatchedFunction, probe: Probe) -> Wrapper:
        return ModelPlan(patched, self.layers)
