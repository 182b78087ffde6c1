"""Who runs a step: eager, compile, liger, ours, or ours:SELECTION."""

import argparse
import importlib
import importlib.util
from collections import Counter
from collections.abc import Iterable

from benchmarks.training.workloads import Workload

PEERS = ("eager", "compile", "liger")


def provider_name(text: str) -> str:
    name, colon, selection = text.partition(":")
    if text in (*PEERS, "ours"):
        return text
    if name != "ours" or not colon:
        raise argparse.ArgumentTypeError(f"{text!r} is none of {', '.join(PEERS)}, ours or ours:SELECTION")
    try:
        if not importlib.import_module("liger_autopatch.config").parse_selection(selection):
            raise ValueError(f"{text!r} selects no kernel")
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error)) from None
    return text


def selection_of(provider: str) -> str | None:
    """The provider's LIGER_KERNELS."""
    return None if provider in PEERS else provider.partition(":")[2] or "all"


def missing_package(provider: str, workload: Workload | None = None) -> str | None:
    needed = {
        "liger_kernel": provider == "liger",
        "peft": workload and workload.lora_rank,
        "bitsandbytes": workload and workload.quantised,
    }
    return next((name for name, wanted in needed.items() if wanted and not importlib.util.find_spec(name)), None)


def modules_to_preload(workloads: Iterable[Workload]) -> list[str]:
    modules = ["benchmarks.training.step"]
    for workload in workloads:
        modules.append("transformers.models.{0}.modeling_{0}".format(workload.shape.model_type))
        if workload.lora_rank and not missing_package("eager", workload):
            modules.append("peft")
    return list(dict.fromkeys(modules))


def set_up(provider: str, workload: Workload) -> None:
    """Ours needs nothing here: its process starts with LIGER_KERNELS set."""
    if provider == "liger":
        liger = importlib.import_module("liger_kernel.transformers")
        getattr(liger, f"apply_liger_kernel_to_{workload.shape.model_type}")()


def kernel_use(provider: str, may_be_none: bool = False) -> tuple[dict[str, int], list[str]]:
    """Our calls by kernel, and why any call took the stock path. An error if our provider is not really ours."""
    if selection_of(provider) is None:
        return {}, []
    symbols = importlib.import_module("liger_autopatch").report().as_dict()["symbols"]
    calls: Counter[str] = Counter()
    for symbol in symbols:
        calls[symbol["kernel"]] += symbol["kernel_calls"]
    reasons = [f"{symbol['name']}: {symbol['reason']}" for symbol in symbols if symbol["stock_calls"]]
    if not symbols or not (calls.total() or may_be_none):
        raise ValueError(f"no kernel ran ({'; '.join(reasons) or 'the report is empty'})")
    return dict(+calls), reasons
