"""Collects the reasons that the package's source can give, with `{}` for each value that is filled in."""

import ast
import builtins
import re
from pathlib import Path

import liger_autopatch as la

PACKAGE = Path(la.__file__).parent
# What these take goes into the report. A mismatch is introduced there as one.
TAKERS = re.compile(
    "Declined|Unsupported|NotNow|NotChecked|NeedsExactSize|TooLarge|NoPlan|Abort|MixesTokens|Unstructured|Mismatch"
    "|NotRecognised|count_stock|count_unplanned|note|decline|_refuse|_?refusal|with_cause"
)
# Any other text is a reason if it is worded as one, or is assigned to a name that says so.
WORDING = re.compile(r"\b(it|its) \S+ \S+ \w|^it ")
NAME = re.compile("reason|obstacle|refusal", re.IGNORECASE)
NOT_REPORTED = (
    "harmless",
    "debug",
    "warn",
    "warn_once",
    "say",
    "Patcher",
    *(name for name in dir(builtins) if "Error" in name),
)
INTRODUCES_ANOTHER = re.compile(r"(: |, |since |where )\{\}$|no kernel \(\{\}\)$")
# Here the texts are about settings, are never more than a debug message, or are the remedies themselves.
OTHER_TEXTS = ("cli/", "config.py", "core/tracing/passing.py", "ops/loss/logits/building.py", "reporting/")


def _text(node):
    if isinstance(node, ast.JoinedStr):
        return "".join(part.value if isinstance(part, ast.Constant) else "{}" for part in node.values)
    return node.value if isinstance(node, ast.Constant) and isinstance(node.value, str) else None


def _callee(node):
    return ast.unparse(node.func).rpartition(".")[2] if isinstance(node, ast.Call) else ""


def _reasons_in(node, constants, taker=""):
    if _callee(node) in NOT_REPORTED or (isinstance(node, ast.Expr) and _text(node.value)):
        return
    if isinstance(node, ast.Assign) and ast.unparse(node.targets[0]).endswith("formula"):
        return
    if taker and isinstance(node, ast.Name):
        node = constants.get(node.id, node)
    if (text := _text(node)) is not None:
        if len(re.findall("[a-zA-Z]+", text)) > 1 and (taker or WORDING.search(text)):
            yield f"no match: {text}" if taker == "Mismatch" else text
        return
    if TAKERS.fullmatch(_callee(node)):
        taker = _callee(node)
    elif isinstance(node, ast.Assign) and NAME.search(ast.unparse(node.targets[0])):
        taker = "an assignment"
    for child in ast.iter_child_nodes(node):
        yield from _reasons_in(child, constants, taker)


def reasons_of(source):
    tree = ast.parse(source)
    constants = {ast.unparse(x.targets[0]): x.value for x in tree.body if isinstance(x, ast.Assign) and _text(x.value)}
    return {reason for reason in _reasons_in(tree, constants) if not INTRODUCES_ANOTHER.search(reason)}


def reasons_in_the_package():
    paths = [x for x in PACKAGE.rglob("*.py") if not x.relative_to(PACKAGE).as_posix().startswith(OTHER_TEXTS)]
    return {reason for path in paths for reason in reasons_of(path.read_text("utf-8"))}
