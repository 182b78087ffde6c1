"""Trains one model type on padded, packed and shared batches, and notes whether it skips padding and copies."""

import inspect
import traceback

import torch
from transformers import PretrainedConfig

import liger_autopatch as la
from liger_autopatch import reporting
from tests.support.activation import activate_afresh
from tests.support.compare import kernel_calls
from tests.support.configs import tiny_config
from tests.support.layouts import left_padded_batch, packed_batch, padded_shared_batch, right_padded_batch, shared_batch
from tests.support.models import tiny_model
from tests.sweep.census import Symbol, called_classes
from tests.sweep.one_model import require_tiny
from tests.sweep.outcome import (
    CRASHED,
    DIFFERS,
    MASKED_ATTENTION,
    NO_STOCK,
    SAME,
    SHARED_PREFIXES,
    SKIPPED_PADDING,
    UNCOMPUTED_PADDING,
    Outcome,
)
from tests.sweep.training import Copies, StockFails

LAYOUTS = {"right-padded": right_padded_batch, "left-padded": left_padded_batch, "packed": packed_batch}
SHARED_LAYOUTS = {"sharing prefixes": shared_batch, "padded and sharing prefixes": padded_shared_batch}
WINDOW = 5  # shorter than some documents, and longer than others


def sweep_batches(model_type, dtype):
    la.deactivate()
    try:
        require_tiny(model_type)
        model = tiny_model(model_type, dtype=dtype, **_short_windows(tiny_config(model_type)))
        copies, failing = copies_for(model, LAYOUTS)
    except Exception as error:
        return Outcome(model_type, NO_STOCK, " ".join(f"{type(error).__name__}: {error}".split())[:160])
    layouts = {name: layout for name, layout in LAYOUTS.items() if name not in failing}
    try:
        has_interface = uses_attention_interface(copies.stock, next(iter(layouts.values()))(copies.stock))
        activate_afresh()
        differences, skipped, uncomputed = compare_layouts(copies, layouts)
        shared_differences, why_unshared = _compare_shared(copies)
        differences |= shared_differences
    except Exception:
        return Outcome(model_type, CRASHED, traceback.format_exc(limit=-8))
    kernels, misses = set(kernel_calls(la.report())), {}
    if has_interface:
        model_class = type(copies.stock)
        reasons = {
            MASKED_ATTENTION: None if "attention" in kernels else reason_of("attention"),
            SKIPPED_PADDING: why_padding_stays(skipped, failing),
            UNCOMPUTED_PADDING: why_padding_stays(uncomputed, failing),
            SHARED_PREFIXES: why_unshared,
        }
        misses = {Symbol(kind, model_class.__module__, model_class.__name__): why for kind, why in reasons.items()}
    lines = [f"{name}: {problem}" for name, problem in differences.items()]
    lines += [f"(stock cannot be compared when {', '.join(failing)})"] * bool(failing)
    return Outcome(model_type, DIFFERS if differences else SAME, "\n".join(lines), kernels, misses)


def copies_for(model, layouts):
    """The model's copies, and the layouts that it cannot be compared on, with why."""
    # A few models draw noise in training, which the wider run cannot repeat.
    for training in (True, False):
        copies, failing = Copies(model.train(training)), {}
        for name, make_batch in layouts.items():
            try:
                copies.require_stock(make_batch(model))
            except StockFails as error:
                failing[name] = error
        if len(failing) < len(layouts):
            return copies, failing
    raise next(iter(failing.values()))


def _short_windows(config):
    nested = {
        name: _short_windows(value) for name, value in vars(config).items() if isinstance(value, PretrainedConfig)
    }
    own = {"sliding_window": WINDOW} if type(vars(config).get("sliding_window")) is int else {}
    return own | {name: overrides for name, overrides in nested.items() if overrides}


def uses_attention_interface(model, batch):
    """Read from the code that stock runs, so that the count owes nothing to the patterns."""
    methods = (value for cls in called_classes(model, batch) for base in cls.__mro__ for value in vars(base).values())
    functions = map(inspect.unwrap, filter(inspect.isfunction, methods))
    return any(
        "ALL_ATTENTION_FUNCTIONS" in function.__code__.co_names and function.__module__ != "transformers.modeling_utils"
        for function in filter(inspect.isfunction, functions)
    )


def compare_layouts(copies, layouts):
    """What differs from stock, and for each padded layout why its padding was not skipped, or not in forward too."""
    differences, skipped, uncomputed = {}, {}, {}
    for layout, make_batch in layouts.items():
        before = _skipped_tokens()
        found = copies.train(make_batch, 1) | copies.predict(make_batch(copies.ours, seed=1))
        if layout != "packed":
            for entry in la.report().symbols:  # The reasons that count are those that hold under Trainer too.
                if entry.kernel == "unpad":
                    entry.forget_reasons()
            found |= {f"under Trainer, {name}": x for name, x in copies.train(make_batch, 1, True).items()}
            grown = [now > then for now, then in zip(_skipped_tokens(), before, strict=True)]
            skipped[layout], uncomputed[layout] = (None if has_grown else reason_of("unpad") for has_grown in grown)
        differences |= {f"{layout}, {name}": problem for name, problem in found.items()}
    return differences, skipped, uncomputed


def _compare_shared(copies):
    """What differs from stock, and why some layer has not shared under Trainer or without gradients, if so."""
    differences, reasons = {}, []
    for layout, make_batch in SHARED_LAYOUTS.items():
        try:
            copies.require_stock(make_batch(copies.stock))
        except StockFails as error:
            reasons.append(f"stock fails: {error}")
            continue
        found = copies.train(make_batch, 1)
        entries = [entry for entry in reporting.entries() if entry.kernel == "shared_prefix"]
        for entry in entries:
            entry.forget_reasons()
            entry.shared_tokens = 0
        found |= {f"under Trainer, {name}": x for name, x in copies.train(make_batch, 1, True).items()}
        with torch.no_grad():
            found |= copies.predict(make_batch(copies.ours, seed=1))
        if any(entry.reason for entry in entries) or not any(entry.shared_tokens for entry in entries):
            reasons.append(reason_of("shared_prefix"))
        differences |= {f"{layout}, {name}": problem for name, problem in found.items()}
    return differences, next(iter(reasons), None)


def _skipped_tokens():
    return [
        sum(getattr(entry, name) for entry in reporting.entries()) for name in ("skipped_tokens", "uncomputed_tokens")
    ]


def why_padding_stays(skipped, failing):
    """None if it was skipped on every side that stock can be padded on."""
    if not skipped:
        return f"stock fails on padded batches: {failing['right-padded']}"
    reasons = {layout: reason for layout, reason in skipped.items() if reason}
    if len(reasons) == 1 < len(skipped):
        return "when {}: {}".format(*reasons.popitem())
    return next(iter(reasons.values()), None)


def reason_of(kernel):
    rows = [row for row in la.report().as_dict()["symbols"] if row["kernel"] == kernel and row["reason"]]
    reasons = list(dict.fromkeys(reason for row in rows for reason in row["reason"].split(" | ")))
    return "; ".join(reasons) or "not in the report"
