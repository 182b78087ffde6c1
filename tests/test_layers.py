"""The package's structure: imports point one way, and no code knows a model by its name."""

import ast
import re
import sys
from importlib.util import resolve_name
from pathlib import Path

import pytest
from transformers.models.auto.configuration_auto import CONFIG_MAPPING_NAMES

import liger_autopatch

PACKAGE = Path(liger_autopatch.__file__).parent
# The public functions keep their released names in `kernels`, which is below the operations that define them.
EXPORTS = PACKAGE / "kernels" / "__init__.py"
FILES = sorted(set(PACKAGE.rglob("*.py")) - {EXPORTS})
# A part may import only parts on later lines.
LAYERS = [
    ["cli"],
    ["__init__"],
    ["api"],
    ["live_model", "hook"],
    ["patcher"],
    ["registry"],
    ["unpadding"],
    ["replay"],
    ["layer"],
    ["patterns"],
    ["logits"],
    ["compat"],
    ["dispatch"],
    ["tracing"],
    ["ops"],
    ["kernels"],
    ["batch"],
    ["selection", "recompute"],
    ["_torch", "announcing"],
    ["reporting"],
    ["config"],
]
DEPTH = {part: depth for depth, parts in enumerate(LAYERS) for part in parts}
# Model types that are also plain words.
WORDS = {"align", "bit", "clip", "encoder-decoder", "led"}


def part_of(file):
    return file.relative_to(PACKAGE).parts[0].removesuffix(".py")


def imports(file):
    """The full name of everything that a file imports, at the top or inside a function."""
    package = ".".join(file.relative_to(PACKAGE.parent).parts[:-1])
    for node in ast.walk(ast.parse(file.read_text("utf-8"))):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            module = resolve_name("." * node.level + (node.module or ""), package)
            yield from (f"{module}.{alias.name}" for alias in node.names)


def imported_parts(file):
    names = [name.split(".") for name in imports(file)]
    inside = [[*name, "__init__"][1] for name in names if name[0] == PACKAGE.name]
    return {part if part in DEPTH else "__init__" for part in inside} - {part_of(file)}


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
    assert {part_of(file) for file in FILES} == set(DEPTH)


def test_imports_point_one_way():
    edges = {(file.relative_to(PACKAGE), part_of(file), part) for file in FILES for part in imported_parts(file)}
    assert ("patcher", "registry") in {edge[1:] for edge in edges}
    assert not [f"{file} imports {part}" for file, owner, part in edges if DEPTH[part] <= DEPTH[owner]]


def test_kernels_know_only_torch_and_triton():
    files = [file for file in FILES if part_of(file) in ("kernels", "ops")]
    libraries = {name.split(".")[0] for file in files for name in imports(file)} - sys.stdlib_module_names
    assert libraries == {PACKAGE.name, "torch", "triton", "numpy", "typing_extensions"}
    assert not [
        file.name
        for file in files
        if imported_parts(file) - {"kernels", "batch", "recompute", "_torch"}
        or "transformers" in file.read_text("utf-8")
    ]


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
