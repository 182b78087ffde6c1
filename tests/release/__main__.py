import argparse
import platform
import sys
import tempfile
import textwrap
from importlib.metadata import version
from pathlib import Path

import torch

from tests.release import RELEASE, recording
from tests.release.differences import differences
from tests.release.settings import FAMILIES
from tests.support.compare import DEVICE
from tests.support.processes import REPOSITORY

DESCRIPTION = "Compare losses, logits, gradients and the report's counts with an earlier commit's, bit for bit."


def main():
    from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

    options = _parse(known=sorted(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES))
    with tempfile.TemporaryDirectory() as scratch:
        old, new = (options.recording or Path(scratch, "old")).resolve(), Path(scratch, "new")
        try:
            commit = recording.commit_of(options.revision)
            recording.claim(old, f"{commit} with {_machine()}")
        except ValueError as error:
            sys.exit(f"error: {error}")
        recording.record_commit(commit, old, options.types, options.workers)
        if options.record_only:
            return 0
        new.mkdir()
        recording.record_package(REPOSITORY, new, options.types, options.workers)
        return _judge({name: (recording.read(old, name), recording.read(new, name)) for name in options.types})


def _machine():
    versions = ", ".join(f"{name} {version(name)}" for name in ("torch", "triton", "transformers", "peft", "numpy"))
    processor = f"{platform.machine()} with {torch.backends.cpu.get_cpu_capability()}"
    return f"{versions} on {torch.cuda.get_device_name() if DEVICE.type == 'cuda' else processor}"


def _judge(records):
    differing, same, neither = [], 0, []
    for model_type, (old, new) in records.items():
        if lines := differences(old, new):
            differing.append(model_type)
            print(model_type, textwrap.indent("\n".join(lines), "    "), sep="\n")
        same += sum("error" not in run and run == new.get(setting) for setting, run in old.items())
        neither += [f"{model_type} ({name})" for name in old if "error" in old[name] and "error" in new.get(name, ())]
    if neither:
        print(f"Not compared, because both sides raise: {', '.join(neither)}")
    print(f"{same} runs are the same; {len(differing)} of {len(records)} types differ: {' '.join(differing) or 'none'}")
    return 1 if differing or not same else 0


def _parse(known):
    parser = argparse.ArgumentParser("python -m tests.release", description=DESCRIPTION)
    add = parser.add_argument
    add("--revision", default=RELEASE, help="the commit to compare with; default: the release, %(default)s")
    add("--types", nargs="+", metavar="TYPE", default=known, help="default: every causal-LM type")
    add("--families", dest="types", action="store_const", const=FAMILIES, help="the types that get every setting")
    add("--workers", type=int, default=1, help="default: %(default)s")
    add("--recording", type=Path, metavar="FOLDER", help="keep that commit's side here, and reuse what is here already")
    add("--record-only", action="store_true", help="fill --recording, and compare nothing")
    options = parser.parse_args()
    if unknown := [name for name in options.types if name not in known]:
        parser.error(f"not a causal-LM type in this transformers: {', '.join(unknown)}")
    if options.workers < 1:
        parser.error("--workers must be at least 1")
    if options.record_only and not options.recording:
        parser.error("--record-only needs --recording")
    # The families go first: they are the slowest, and the most telling if a run is cut short.
    options.types = sorted(set(options.types), key=lambda name: (name not in FAMILIES, name))
    return options


if __name__ == "__main__":
    sys.exit(main())
