"""Who runs a step: eager, compile, liger, ours, or ours:SELECTION."""

import argparse
import importlib
import importlib.util
import os
from collections import Counter
from collections.abc import Iterable

import liger_autopatch
from benchmarks.command import say
from benchmarks.training.workloads import Workload
from liger_autopatch.config import parse_selection

PEERS = ("eager", "compile", "liger")


def add_option(parser: argparse.ArgumentParser, names: list[str]) -> None:
    choices = f"{', '.join(names)}, or a selection such as ours:all,-rope"

    def provider(text: str) -> str:
        if text in names:
            return text
        if not text.startswith("ours:"):
            raise argparse.ArgumentTypeError(f"{text!r} is none of {choices}")
        try:
            if not parse_selection(text.removeprefix("ours:")):
                raise ValueError(f"{text!r} selects no kernel")
        except ValueError as error:
            raise argparse.ArgumentTypeError(str(error)) from None
        return text

    parser.add_argument("--providers", nargs="+", type=provider, default=names, metavar="NAME", help=choices)


def selection_of(provider: str) -> str | None:
    """The provider's LIGER_KERNELS."""
    return None if provider in PEERS else provider.partition(":")[2] or "all"


def runnable(options: argparse.Namespace, workload: Workload | None = None) -> list[str]:
    """The chosen providers that can run here. Says why any other is left out."""
    usable = []
    for provider in dict.fromkeys(options.providers):
        label = f"{workload.name} {provider}" if workload else provider
        needed = {
            "liger_kernel": provider == "liger",
            "peft": workload and workload.lora_rank,
            "bitsandbytes": workload and workload.quantised,
        }
        if missing := [name for name, wanted in needed.items() if wanted and not importlib.util.find_spec(name)]:
            say(f"{label}: not run, because {missing[0]} is not installed")
        elif provider == "liger" and options.tiny:
            say(f"{label}: not run, because its kernels need a GPU")
        else:
            usable.append(provider)
    return usable


def peer_note(provider: str, has_experts: bool) -> str:
    untuned = provider == "liger" and has_experts and os.environ.get("LIGER_FUSED_MOE_AUTOTUNE", "0") == "0"
    return "with its autotuning off (LIGER_FUSED_MOE_AUTOTUNE=0)" if untuned else ""


def modules_to_preload(workloads: Iterable[Workload]) -> list[str]:
    modules = ["benchmarks.training.step"]
    for workload in workloads:
        model_type = workload.shape.model_type
        modules.append(f"transformers.models.{model_type}.modeling_{model_type}")
        if workload.lora_rank and importlib.util.find_spec("peft"):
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
    report = liger_autopatch.report().as_dict()
    symbols = report["symbols"]
    calls: Counter[str] = Counter()
    for symbol in symbols:
        calls[symbol["kernel"]] += symbol["kernel_calls"]
    reasons = [f"{symbol['name']}: {symbol['reason']}" for symbol in symbols if symbol["stock_calls"]]
    if not report["selected"] or not (calls.total() or may_be_none):
        raise ValueError(f"no kernel ran ({'; '.join(reasons) or 'the report is empty'})")
    return dict(+calls), reasons
