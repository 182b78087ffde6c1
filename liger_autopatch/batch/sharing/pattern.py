"""Wraps a model, nominates the prefixes that its batch's rows share, and chooses how its layers will use them."""

from __future__ import annotations

import functools

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from liger_autopatch.batch import prefixes
from liger_autopatch.batch.padding import has_holes
from liger_autopatch.batch.unpadding.backward import NO_BACKWARD
from liger_autopatch.batch.unpadding.batch import PaddedBatch
from liger_autopatch.batch.unpadding.callers import find_root
from liger_autopatch.batch.unpadding.pattern import IRREGULAR_MASK, least_tokens, require_flat_rows
from liger_autopatch.batch.unpadding.skipping import Skipping, current
from liger_autopatch.core.dispatch.patched import PatchedFunction
from liger_autopatch.core.dispatch.plans import Pattern, Proceed, Wrapper
from liger_autopatch.core.dispatch.scope import Args, Kwargs, ScopeVar
from liger_autopatch.core.runtime import NOT_ON_GPU, Declined, Unsupported
from liger_autopatch.core.tracing import kv_cache
from liger_autopatch.core.tracing.probe import Probe
from liger_autopatch.core.trees import tensors_in
from liger_autopatch.integrations import bodies
from liger_autopatch.integrations.models import is_model_class
from liger_autopatch.layer import checkpoint
from liger_autopatch.layer.pattern import LayerPattern
from liger_autopatch.ops.attention.mask_pattern import CURRENT_PADDING
from liger_autopatch.ops.attention.pattern import why_attention_is_small
from liger_autopatch.reporting import harmless
from .batch import SharedBatch
from .layers import SharingLayers
from .proof import ModelCall, Sharing

LEAST_SHARE = 0.1  # Prefixes are shared only if that saves this share of the tokens that would be computed.
TOO_LITTLE = harmless("its rows share too little to gain from it")
_NO_IDS = harmless("it is given inputs_embeds, and prefixes are found from token ids")
_CACHED = harmless("its KV cache holds earlier tokens, or is of a special kind")
_NO_LAYERS = "none of its layers is patched and gets one hidden state for each token"
# These are compared in another way, or are the same for all rows.
_NOT_FEATURES = ("input_ids", "attention_mask", "logits_to_keep", "cache_position", "num_items_in_batch")
_IS_NOMINATED = ScopeVar(False)  # An enclosing model has already looked at this batch.


def _describe_tokens(ids: NDArray, arguments: Kwargs) -> tuple[NDArray, list[str]]:
    """All the integers that the model gets for each token, and the names of its other tensors."""
    features, unread = [ids], []
    if not isinstance(arguments.get("position_ids"), Tensor):
        features.append(np.arange(ids.shape[1])[None])
    for name, value in arguments.items():
        if name in _NOT_FEATURES or "label" in name:
            continue
        is_integer = type(value) is Tensor and not value.is_floating_point() and not value.is_complex()
        if is_integer and value.shape[-2:] in (ids.shape, (1, ids.shape[1])):
            features += list(value.cpu().numpy().reshape(-1, *value.shape[-2:]))
        elif any(x.ndim or x.requires_grad for x in tensors_in(value)):
            unread.append(name)
    return np.stack(np.broadcast_arrays(*features), 2, dtype=np.int64), unread


class PrefixPlan(Wrapper):
    kernel = "shared_prefix"
    formula = "layers on one row that holds each shared prefix once"

    def __init__(self, patched: PatchedFunction, layers: LayerPattern) -> None:
        self.names, self.layers = patched.names[1:], layers

    def call(self, proceed: Proceed, args: Args, kwargs: Kwargs) -> object:
        if _IS_NOMINATED.get():
            return proceed(args, kwargs)
        arguments = dict(zip(self.names, args[1:], strict=False), **kwargs)
        ids, embeddings = arguments.get("input_ids"), arguments.get("inputs_embeds")
        shape = embeddings.shape[:-1] if isinstance(embeddings, Tensor) else ids.shape if type(ids) is Tensor else ()
        if len(shape) != 2:
            return proceed(args, kwargs)
        _IS_NOMINATED.set(True)
        if min(shape) < 2:  # This is a single row, or a decoding step.
            return proceed(args, kwargs)
        self.health.entry.tokens += shape[0] * shape[1]
        padded, skipping = _way_of_skipping(arguments)
        unshared = padded if skipping or (padded and torch.is_grad_enabled()) else None
        try:
            sharing = self._nominate(args[0], arguments, unshared, skipping is not None)
        except Unsupported as reason:
            self.health.count_stock(str(reason))
            return proceed(args, kwargs)

        outer, layers = current.skipping, SharingLayers(sharing, skipping, self.layers, shape)
        checkpoint.install_dispatcher()
        try:
            if unshared is not None and skipping is None:
                unshared.sharing = sharing
            else:
                current.skipping = layers
            result = proceed(args, kwargs)
        finally:
            current.skipping = outer
            sharing.finish()
            layers.finish()
        if padded is not None and unshared is None:
            padded.reason = padded.reason or NO_BACKWARD
        if not sharing.is_used:
            self.health.count_stock(sharing.reason or (padded and padded.reason) or _NO_LAYERS)
            return result
        self.health.count_kernel()
        if sharing.reason is not None:
            self.health.entry.note(sharing.reason)
        return result

    def _nominate(self, model: nn.Module, arguments: Kwargs, unshared: PaddedBatch | None, is_proven: bool) -> Sharing:
        """`is_proven` means that a dry run has shown the script to get nothing from inside the layers."""
        ids, mask = arguments.get("input_ids"), arguments["attention_mask"]
        if ids is None or arguments.get("inputs_embeds") is not None:
            raise Declined(_NO_IDS)
        caches = [cache for name in bodies.CACHE_NAMES if (cache := arguments.get(name)) is not None]
        if not all(kv_cache.is_dynamic(cache) and _is_empty(cache) for cache in caches):
            raise Declined(_CACHED)
        if mask is not None and not (type(mask) is Tensor and mask.shape == ids.shape):
            raise Declined(harmless("its mask is not one value for each token"))
        least = least_tokens(model)
        if ids.numel() - ids.shape[1] < least:
            raise Declined(TOO_LITTLE)
        # A small mask is built densely, and a flat row cannot use that.
        if why_attention_is_small(len(ids), ids.shape[1], ids.shape[1]):
            raise Declined(harmless("its rows are too short to gain from it"))
        try:
            require_flat_rows(model, ids, self.health)
        except Unsupported as reason:  # Most batches share nothing, so the summary should not call this a loss.
            is_plain = str(reason) in (NOT_ON_GPU, self.health.failure)
            raise Declined(
                str(reason) if is_plain else harmless(f"its rows are not compared, since {reason}")
            ) from None

        # This waits for the GPU, as stock does when it builds a padding mask.
        values = ids.cpu().numpy()
        if unshared is not None:
            real, computed = unshared.real_on_cpu, len(unshared.needed)
        else:
            mask = None if mask is None else mask.cpu()
            real = torch.from_numpy(np.ones(ids.shape, bool)) if mask is None else mask != 0
            computed = ids.numel()
        wanted = max(LEAST_SHARE * computed, least)
        # Equal rows share their padding too, if that is computed.
        padding = 0 if unshared is not None else computed - np.count_nonzero(real.numpy())
        if not prefixes.could_save(values, real.numpy(), wanted) and not (padding and _has_equal_rows(values)):
            raise Declined(TOO_LITTLE)
        if unshared is None and mask is not None and not _is_regular(mask, real):
            raise Declined(IRREGULAR_MASK)
        tokens, unread = _describe_tokens(values, arguments)
        sources = prefixes.find_sources(tokens, real.numpy(), with_padding=unshared is None)
        if np.count_nonzero(sources != np.arange(len(sources))) < wanted:
            raise Declined(TOO_LITTLE)

        with_gradients = torch.is_grad_enabled()
        drops_inner_results = is_proven or (with_gradients and not caches and _keeps_only_loss(model))
        call = ModelCall(model, arguments, with_gradients, drops_inner_results, unread)
        return Sharing(
            call, self.health, functools.partial(SharedBatch, real, sources, ids.device, self.health, unshared)
        )


def _way_of_skipping(arguments: Kwargs) -> tuple[PaddedBatch | None, Skipping | None]:
    """What `unpad` has chosen for this call: its batch, and the steps if the padding is never computed."""
    batch, skipping = CURRENT_PADDING.get(), current.skipping
    if not isinstance(batch, PaddedBatch) or current.mask is not arguments["attention_mask"]:
        return None, None
    if isinstance(skipping, Skipping) and skipping.batch is batch:
        return batch, skipping
    return (batch if batch.is_worth_splitting else None), None


def _is_empty(cache: object) -> bool:
    return all(getattr(layer, "keys", None) is None for layer in vars(cache).get("layers", ()))


def _is_regular(mask: Tensor, real: Tensor) -> bool:
    return not has_holes(real) and torch.equal(mask, real.to(mask.dtype))


def _has_equal_rows(ids: NDArray) -> bool:
    return len({row.tobytes() for row in ids}) < len(ids)


def _keeps_only_loss(model: nn.Module) -> bool:
    root = find_root()
    return root is not None and root.keeps_only_loss and not bodies.is_watched(model)


class PrefixPattern(Pattern):
    kernels = ("shared_prefix",)
    replaces = probes = helps_decoding = False

    def __init__(self, layers: LayerPattern) -> None:
        self.layers = layers

    def claims(self, patched: PatchedFunction, module: nn.Module) -> bool:
        return is_model_class(type(module)) and {"input_ids", "attention_mask"} <= set(patched.names)

    def signature(self, args: Args, kwargs: Kwargs) -> None:
        return None

    def recognise(self, patched: PatchedFunction, probe: Probe) -> Wrapper:
        return PrefixPlan(patched, self.layers)
