import argparse
import os
import sys
import textwrap
from importlib.metadata import version
from pathlib import Path

import torch

from tests.support.compare import DEVICE
from tests.sweep import journal
from tests.sweep.coverage import coverages, failures
from tests.sweep.docs import write_docs
from tests.sweep.outcome import CHECKS, IMAGES, REPLAY, SAME, SEQ2SEQ
from tests.sweep.workers import run_all

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16}


def main():
    options = _parse()
    hardware = torch.cuda.get_device_name() if DEVICE.type == "cuda" else "a CPU under Triton's interpreter"
    versions = ", ".join(f"{name} {version(name)}" for name in ("transformers", "torch", "triton"))
    setting = f"{versions}, in {options.dtype} on {hardware}"
    problems = [f"{check}: {problem}" for check in options.checks for problem in _run(check, setting, options)]
    print(f"FAILED: {'; '.join(problems)}" if problems else "PASSED")
    return 1 if problems else 0


def _types_of(check):
    from transformers.models.auto import modeling_auto

    task = {IMAGES: "IMAGE_TEXT_TO_TEXT", SEQ2SEQ: "SEQ_TO_SEQ_CAUSAL_LM"}.get(check, "CAUSAL_LM")
    return sorted(getattr(modeling_auto, f"MODEL_FOR_{task}_MAPPING_NAMES"))


def _run(check, setting, options):
    model_types = [name for name in _types_of(check) if not options.types or name in options.types]
    if not model_types:
        return []
    print(f"{check}: {len(model_types)} model types with {setting}", flush=True)
    known = journal.read(options.journal, check, setting) if options.journal else {}
    outcomes = [known[model_type] for model_type in model_types if model_type in known]
    waiting = [model_type for model_type in model_types if model_type not in known]
    for outcome in run_all(check, waiting, DTYPES[options.dtype], options.workers, options.timeout):
        outcomes.append(outcome)
        if options.journal:
            journal.append(options.journal, check, setting, outcome)
        print(f"[{len(outcomes)}/{len(model_types)}] {outcome.model_type}: {outcome.status}", flush=True)
        if outcome.detail:
            print(textwrap.indent("\n".join(outcome.detail.splitlines()[:24]), "    "), flush=True)
    outcomes.sort(key=lambda outcome: outcome.model_type)

    for coverage in coverages(outcomes, check):
        print(f"\n{coverage.kind}: {coverage}")
        for name, reason in coverage.misses.items():
            print(f"    {name}: {reason}")
    print(f"\n{sum(outcome.status == SAME for outcome in outcomes)} of {len(outcomes)} types match stock")
    print("; ".join(f"{coverage.kind} {coverage}" for coverage in coverages(outcomes, check)))
    if options.write_docs and check != REPLAY:
        write_docs(outcomes, setting, check=check)
    return failures(outcomes, complete=not options.types, check=check)


def _parse():
    on_gpu = DEVICE.type == "cuda"
    parser = argparse.ArgumentParser("python -m tests.sweep", description="Compare every model type with stock.")
    parser.add_argument("--dtype", choices=DTYPES, default="bf16" if on_gpu else "fp32", help="default: %(default)s")
    parser.add_argument("--types", nargs="+", metavar="TYPE", help="only these; coverage is then not judged")
    parser.add_argument("--checks", nargs="+", choices=CHECKS, default=CHECKS, help="default: all")
    parser.add_argument("--journal", type=Path, metavar="FILE", help="add outcomes to it, and skip the types it has")
    parser.add_argument("--workers", type=int, default=min(12, os.cpu_count() or 1), help="default: %(default)s")
    parser.add_argument("--timeout", type=int, default=90 if on_gpu else 900, help="seconds a type may take")
    parser.add_argument("--write-docs", action="store_true", help="rewrite the tables in docs/models.md")
    options = parser.parse_args()
    known = {name for check in options.checks for name in _types_of(check)}
    if unknown := [name for name in options.types or () if name not in known]:
        parser.error(f"not a type that these checks have in this transformers: {', '.join(unknown)}")
    if options.workers < 1 or options.timeout < 1:
        parser.error("--workers and --timeout must be at least 1")
    if options.types and options.write_docs:
        parser.error("--write-docs needs every type, so leave out --types")
    return options


if __name__ == "__main__":
    sys.exit(main())
