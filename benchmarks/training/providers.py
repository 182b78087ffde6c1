"""Who runs a step: eager, compile, liger, expert, ours, or ours:SELECTION."""

import argparse
import importlib
import importlib.util
import os
from collections import Counter
from collections.abc import Iterable
from pathlib import Path

import liger_autopatch
from benchmarks.command import say
from benchmarks.training.workloads import PEERS, Workload
from liger_autopatch.config import parse_selection

TARGET_PEER = "peer"  # stands for whichever provider a workload's target is set against
WITH_LIGER = ("liger", "expert")


def add_option(parser: argparse.ArgumentParser, names: list[str]) -> None:
    choices = f"{', '.join(names)}, {TARGET_PEER} (the target's), or a selection such as ours:all,-rope"

    def provider(text: str) -> str:
        if text in (*names, TARGET_PEER):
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
    name, _, selection = provider.partition(":")
    return (selection or "all") if name == "ours" else None


def runnable(options: argparse.Namespace, workload: Workload | None = None) -> list[str]:
    """The chosen providers that can run here. Says why any other is left out."""
    usable = []
    peer = workload.target.peer if workload and workload.target else "eager"
    for provider in dict.fromkeys(peer if name == TARGET_PEER else name for name in options.providers):
        if workload and provider in PEERS and provider not in workload.peers:
            continue
        label = f"{workload.name} {provider}" if workload else provider
        needed = {
            "liger_kernel": provider in WITH_LIGER,
            "fla": provider == "fla",
            "peft": workload and workload.lora_rank,
            "bitsandbytes": workload and workload.quantised,
            "accelerate": workload and workload.under_trainer,
            "trl": workload and workload.trainer.startswith("trl_"),
        }
        if missing := [name for name, wanted in needed.items() if wanted and not importlib.util.find_spec(name)]:
            say(f"{label}: not run, because {missing[0]} is not installed")
        elif workload and not has_model(workload):
            say(f"{label}: not run, because this transformers has no {workload.shape.model_type}")
        elif provider in WITH_LIGER and options.tiny:
            say(f"{label}: not run, because its kernels need a GPU")
        else:
            usable.append(provider)
    return usable


def has_model(workload: Workload) -> bool:
    """Looks for its folder, as importing transformers would take this process seconds."""
    folder = importlib.util.find_spec("transformers").submodule_search_locations[0]
    return Path(folder, "models", model_folder(workload)).is_dir()


def peer_note(provider: str, has_experts: bool) -> str:
    untuned = provider == "liger" and has_experts and os.environ.get("LIGER_FUSED_MOE_AUTOTUNE", "0") == "0"
    return "with its autotuning off (LIGER_FUSED_MOE_AUTOTUNE=0)" if untuned else ""


def model_folder(workload: Workload) -> str:
    return workload.shape.model_type.removesuffix("_text")


def modules_to_preload(workloads: Iterable[Workload]) -> list[str]:
    modules = ["benchmarks.training.step"]
    for workload in workloads:
        modules.append("transformers.models.{0}.modeling_{0}".format(model_folder(workload)))
        if workload.lora_rank and importlib.util.find_spec("peft"):
            modules.append("peft")
    return list(dict.fromkeys(modules))


def set_up(provider: str, workload: Workload) -> None:
    """Ours needs nothing here: its process starts with LIGER_KERNELS set. A Trainer applies liger-kernel itself."""
    if provider in WITH_LIGER and workload.trainer in ("", "fsdp"):
        patches = importlib.import_module("liger_kernel.transformers.monkey_patch")
        patches.MODEL_TYPE_TO_APPLY_LIGER_FN[workload.shape.model_type]()


def kernel_use(provider: str, may_be_none: bool = False) -> tuple[dict[str, int], list[str]]:
    """Our calls by kernel, and why any call took the stock path. An error if our provider is not really ours."""
    if selection_of(provider) is None:
        return {}, []
    report = liger_autopatch.report().as_dict()
    entries = report["symbols"]
    calls: Counter[str] = Counter()
    for entry in entries:
        calls[entry["kernel"]] += entry["kernel_calls"]
    reasons = [f"{entry['name']}: {entry['reason']}" for entry in entries if entry["stock_calls"]]
    if not report["selected"] or not (calls.total() or may_be_none):
        raise ValueError(f"no kernel ran ({'; '.join(reasons) or 'the report is empty'})")
    return dict(+calls), reasons
