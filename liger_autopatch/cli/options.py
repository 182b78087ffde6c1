"""Read `liger-run`'s arguments and call the mode they ask for."""

from __future__ import annotations

import argparse
import os
import sys
from collections.abc import Sequence

from liger_autopatch import __version__, hook
from liger_autopatch.config import ALIASES, KERNELS, Settings, parse_selection, writable_report_path
from . import launch

USAGE = """\
liger-run [-k LIST] [--report FILE] [--strict] [--verify N] (script.py | -m module | command) [args...]
       liger-run [-k LIST] --compare [--steps N] (script.py | -m module | command) [args...]
       liger-run [-k LIST] --check MODEL [--trust-remote-code]
       liger-run --list | --doctor | --version"""
DEFAULT_STEPS = 10
STEPS_WITH_REPLAY = 60  # Each batch size has to recur before it is captured.
_TAKE_A_VALUE = ("-k", "--kernels", "--report", "--verify", "--steps", "--check")


def main(argv: Sequence[str] | None = None) -> int:
    parser = _parser()
    own, target = _split(list(sys.argv[1:] if argv is None else argv))
    options = parser.parse_args(own)
    if mistake := _mistake(options, target):
        parser.error(mistake)
    if options.list:
        print(_kernel_list())
        return 0
    if options.doctor:
        from .doctor import doctor

        return doctor()

    os.environ.update(_variables(options))
    try:
        settings = Settings.from_environment()
    except ValueError as error:
        parser.exit(2, f"liger-run: error: {error}\n")
    if settings.report_path:
        os.environ["LIGER_REPORT"] = settings.report_path
    if not settings.kernels and (options.compare or options.check is not None):
        parser.error(f"the selection {os.environ['LIGER_KERNELS']!r} names no kernel; choose some, as in -k all")

    if options.check is not None:
        from .check import check

        hook.uninstall()  # The .pth may have read a LIGER_KERNELS that -k has since replaced.
        return check(options.check, settings.kernels, trust_remote_code=options.trust_remote_code)
    try:
        command = launch.resolve(target)
        if options.compare:
            from .compare import compare

            default = STEPS_WITH_REPLAY if "replay" in settings.kernels else DEFAULT_STEPS
            return compare(command, options.steps or default, settings.report_path, options.strict)
        launch.replace_process(command)
    except launch.LaunchError as error:
        parser.exit(error.status, f"liger-run: error: {error}\n")
    except KeyboardInterrupt:
        return 130


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="liger-run",
        usage=USAGE,
        description="Run a program with fused Triton kernels in its Hugging Face models.",
        epilog="Everything from the script, module or command onwards is passed to it unchanged.",
        allow_abbrev=False,
    )
    add = parser.add_argument
    examples = "such as rms_norm,rope or all,-rope (default: LIGER_KERNELS, else all)"
    add("-k", "--kernels", metavar="LIST", type=_selection, action="append", help=examples)
    add("--report", metavar="FILE", type=_report_path, help="keep a JSON report of what has run")
    add("--strict", action="store_true", help="raise if a kernel cannot run; with --compare, fail if losses differ")
    add("--verify", metavar="N", type=_count, help="check each patched function's first N calls against stock code")
    defaults = f"{STEPS_WITH_REPLAY}, or {DEFAULT_STEPS} without replay"
    add("--steps", metavar="N", type=_count, help=f"optimizer steps for --compare (default: {defaults})")
    add("--trust-remote-code", action="store_true", help="let --check run the Python files that MODEL ships")
    mode = parser.add_mutually_exclusive_group().add_argument
    mode("--compare", action="store_true", help="run twice, stock and patched; judge time, memory and losses")
    mode("--check", metavar="MODEL", help="show what would be replaced, and stay slow, in a model or PEFT adapter")
    mode("--list", action="store_true", help="list the kernels")
    mode("--doctor", action="store_true", help="check this installation, and say how to mend it")
    mode("--version", action="version", version=f"liger-autopatch {__version__}")
    return parser


def _split(argv: list[str]) -> tuple[list[str], list[str]]:
    """Splits our options from the program's, since argparse would take some of those, and refuse `-k -rope`."""
    own = []
    while argv and argv[0].startswith("-") and argv[0] != "-m":
        option = argv.pop(0)
        if option == "--":
            break
        if option in ("-k", "--kernels") and argv and not argv[0].startswith("--"):
            own.append(f"--kernels={argv.pop(0)}")
        elif option in _TAKE_A_VALUE and argv:
            own += [option, argv.pop(0)]
        else:
            own.append(option)
    return own, argv


def _mistake(options: argparse.Namespace, target: list[str]) -> str | None:
    runs_nothing = options.list or options.doctor or options.check is not None
    if runs_nothing and target:
        return f"--list, --doctor and --check run no program, but {target[0]!r} was given"
    if not runs_nothing and target in ([], ["-m"]):
        return "name a script, a module or a command to run, as in: liger-run train.py"
    if options.steps is not None and not options.compare:
        return "--steps belongs to --compare; put the script's own options after its name"
    if options.steps == 0:
        return "--steps must be at least 1"
    if options.trust_remote_code and options.check is None:
        return "--trust-remote-code belongs to --check; put the script's own options after its name"
    return None


def _variables(options: argparse.Namespace) -> dict[str, str]:
    inherited = os.environ.get("LIGER_KERNELS", "").strip() or "all"
    variables = {"LIGER_KERNELS": inherited if options.kernels is None else ",".join(options.kernels)}
    if options.report:
        variables["LIGER_REPORT"] = options.report
    if options.strict:
        variables["LIGER_STRICT"] = "1"
    if options.verify is not None:
        variables["LIGER_VERIFY"] = str(options.verify)
    return variables


def _kernel_list() -> str:
    width = max(map(len, KERNELS))
    kernels = [f"  {name:{width}}  {description}" for name, description in KERNELS.items()]
    aliases = [f"  {alias:{width}}  {', '.join(names)}" for alias, names in ALIASES.items()]
    usage = "'all' selects all; 'all,-rope' all but one."
    return "\n".join(["Kernels", *kernels, "", "Aliases", *aliases, "", usage])


def _selection(text: str) -> str:
    try:
        parse_selection(text)
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error)) from None
    return text


def _report_path(text: str) -> str:
    try:
        return writable_report_path(text)
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error)) from None


def _count(text: str) -> int:
    if not text.isdecimal():
        raise argparse.ArgumentTypeError(f"expected a whole number, such as 3, not {text!r}")
    return int(text)
