"""The package's structure: imports point one way, and no code knows a model by its name."""

import ast
import collections
import graphlib
import re
import sys
from importlib.util import resolve_name
from pathlib import Path

import pytest
from transformers.models.auto.configuration_auto import CONFIG_MAPPING_NAMES

import liger_autopatch

PACKAGE = Path(liger_autopatch.__file__).parent
FILES = sorted(PACKAGE.rglob("*.py"))
# A part may import only parts on later lines.
LAYERS = [
    ["cli"],
    ["api", "kernels"],
    ["live_model", "hook"],
    ["patcher"],
    ["registry"],
    ["batch.sharing", "batch.segments"],
    ["batch.unpadding", "integrations.trainer_step"],
    ["graphs"],
    ["layer"],
    ["ops.mlp", "ops.moe", "ops.attention", "ops.scan", "ops.loss"],
    ["ops.linear", "ops.rope", "ops.embedding", "ops.vision"],
    ["ops.norm"],
    ["ops.activation"],
    ["ops"],
    ["integrations"],
    ["core.dispatch"],
    ["core.tracing"],
    ["batch"],
    ["core"],
    ["reporting"],
    ["config"],
]
DEPTH = {part: depth for depth, parts in enumerate(LAYERS) for part in parts}
# Model types that are also plain words.
WORDS = {"align", "beam", "bit", "clip", "encoder-decoder", "led"}


def name_of(file):
    return ".".join(file.relative_to(PACKAGE.parent).with_suffix("").parts).removesuffix(".__init__")


MODULES = {name_of(file): file for file in FILES}


def part_of(module):
    """None for the package's own `__init__`."""
    path = module.split(".")[1:]
    return next((part for part in (".".join(path[:2]), ".".join(path[:1])) if part in DEPTH), None)


def imports(file):
    """The full name of everything that a file imports, at the top or inside a function."""
    package = ".".join(file.relative_to(PACKAGE.parent).parts[:-1])
    for node in ast.walk(ast.parse(file.read_text("utf-8"))):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            module = resolve_name("." * node.level + (node.module or ""), package)
            yield from (f"{module}.{alias.name}" for alias in node.names)


def imported_modules(file):
    found = {name if name in MODULES else name.rpartition(".")[0] for name in imports(file)}
    return (found & MODULES.keys()) - {name_of(file)}


def words_in_code(source):
    """The words of names and strings, in lower case. Comments, docstrings and text for people do not count."""
    for node in ast.walk(ast.parse(source)):
        for _, value in ast.iter_fields(node):
            if isinstance(value, str) and " " not in value.strip():
                yield from (word.lower() for word in re.findall(r"[A-Z]+\d*(?![a-z])|[A-Z]?[a-z]+\d*", value))


def model_names_in(source):
    text = " " + " ".join(words_in_code(source)) + " "
    return {name for name in CONFIG_MAPPING_NAMES if f" {re.sub('[-_]', ' ', name)} " in text} - WORDS


def test_every_part_has_a_layer():
    assert {part_of(module) for module in MODULES if module != PACKAGE.name} == set(DEPTH)


def test_imports_point_one_way():
    edges = {(name, part_of(name), part_of(other)) for name in MODULES for other in imported_modules(MODULES[name])}
    assert ("patcher", "registry") in {edge[1:] for edge in edges}
    between_parts = [(name, own, other) for name, own, other in edges if own and other and own != other]
    assert not [f"{name} imports {other}" for name, own, other in between_parts if DEPTH[other] <= DEPTH[own]]


def test_no_modules_import_each_other():
    graphlib.TopologicalSorter({name: imported_modules(file) for name, file in MODULES.items()}).prepare()


def test_no_two_classes_share_a_name():
    """Every operation has records with the names that the autograd adapter gives them."""
    trees = [ast.parse(file.read_text("utf-8")) for file in FILES]
    names = collections.Counter(node.name for tree in trees for node in tree.body if isinstance(node, ast.ClassDef))
    assert {name for name, count in names.items() if count > 1} <= {"Spec", "Inputs", "Saved", "Outputs"}


def test_kernels_know_only_torch_and_triton():
    needed = {f"{PACKAGE.name}.kernels"}
    while more := {other for name in needed for other in imported_modules(MODULES[name])} - needed:
        needed |= more
    files = [MODULES[name] for name in needed if name.split(".")[1:2] in (["ops"], ["core"])]
    libraries = {name.split(".")[0] for file in files for name in imports(file)} - sys.stdlib_module_names
    assert {"torch", "triton"} <= libraries <= {PACKAGE.name, "torch", "triton", "numpy", "typing_extensions"}
    assert not [name for name in needed if ".dispatch" in name or part_of(name) == "integrations"]
    assert not [file.name for file in files if "transformers" in file.read_text("utf-8")]


def test_private_torch_names_live_in_one_module():
    private = re.compile(r"\b(torch|aten|Tensor)(\.\w+)*\._[a-zA-Z]|from torch[\w.]* import .*\b_\w")
    found = {file.name for file in FILES if private.search(file.read_text("utf-8"))}
    assert found == {"_torch.py"}


def test_any_is_rare():
    assert sum(len(re.findall(r"\bAny\b", file.read_text("utf-8"))) for file in FILES) < 250


def test_no_model_is_known_by_name():
    found = {str(file.relative_to(PACKAGE)): model_names_in(file.read_text("utf-8")) for file in FILES}
    assert not {file: names for file, names in found.items() if names}


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ("if kind == 'gemma2': pass", {"gemma2"}),
        ("isinstance(x, LlamaRMSNorm)", {"llama"}),
        ("import transformers.models.gpt_neox", {"gpt_neox"}),
        ("def f():\n    'As in Llama.'  # and gemma", set()),
    ],
)
def test_the_search_finds_model_names_in_code(source, expected):
    assert model_names_in(source) == expected
