"""The finder alone: a miniature transformers and a patcher that only takes notes keep each interpreter quick."""

import sys
import textwrap

import pytest

from liger_autopatch import hook
from tests.support.processes import output_of, run, search_path, write_files

MODEL = "transformers.models.toy.modeling_toy"
MINIATURE = {
    "transformers/__init__.py": "",
    "transformers/models/__init__.py": "",
    "transformers/models/toy/__init__.py": "",
    "transformers/models/toy/configuration_toy.py": "",
    "transformers/models/toy/modeling_toy.py": "finished = True",
    "transformers/models/toy/modeling_broken.py": "raise KeyError('its own error')",
    "transformers/dynamic_module_utils.py": """
        import sys, types

        def get_class_in_module(name):
            sys.modules[name] = module = types.ModuleType(name)
            exec("class Model: pass\\nfinished = True", vars(module))
            return module.Model
    """,
}
PRELUDE = """
import importlib, importlib.util, sys, types
from liger_autopatch import hook

calls = []
sys.modules["liger_autopatch.patcher"] = types.SimpleNamespace(
    start_from_environment=lambda: calls.append("started"),
    patch_module=lambda module: calls.append(module.finished and module.__name__),
)
"""


@pytest.fixture
def script(tmp_path):
    write_files(tmp_path, MINIATURE)

    def run_script(code, runner=output_of, **variables):
        program = PRELUDE + textwrap.dedent(code) + "\nprint(*calls)"
        return runner(sys.executable, "-c", program, PYTHONPATH=search_path(tmp_path), **variables)

    return run_script


@pytest.mark.parametrize(
    ("name", "watched"),
    [
        ("transformers.models.llama.modeling_llama", True),
        ("transformers.models.data2vec.modeling_data2vec_text", True),
        ("transformers_modules.org.repo.abc123.model", True),
        ("transformers.activations", True),
        ("transformers.loss.loss_utils", True),
        ("peft.tuners.lora.bnb", True),
        ("transformers.models.llama.configuration_llama", False),
        ("transformers.models.llama", False),
        ("transformers", False),
        ("my.transformers.models.llama.modeling_llama", False),
    ],
)
def test_which_modules_are_watched(name, watched):
    assert hook.is_watched(name) is watched


def test_each_watched_module_is_patched_once_after_it_has_run(script):
    code = f"""
        hook.start(); hook.start()
        import {MODEL}, transformers.models.toy.configuration_toy
    """
    assert script(code, LIGER_KERNELS="all") == f"started {MODEL}"


def test_a_selection_that_is_off_patches_nothing_and_reads_no_other_setting(script):
    assert script(f"hook.start(); import {MODEL}", LIGER_KERNELS="off", LIGER_LOG="loud") == ""


def test_the_programs_own_activation_is_not_overridden_by_the_environment(script):
    assert script(f"hook.start(); hook.install(); import {MODEL}", LIGER_KERNELS="all") == MODEL


def test_start_after_transformers_is_imported(script):
    code = f"""
        import os, transformers
        os.environ["LIGER_KERNELS"] = "all"
        hook.start()
        import {MODEL}
    """
    assert script(code) == f"started {MODEL}"


def test_uninstall_restores_the_meta_path(script):
    code = f"""
        before = list(sys.meta_path)
        hook.install(); hook.install(); hook.uninstall(); hook.uninstall()
        assert sys.meta_path == before
        import {MODEL}
    """
    assert script(code) == ""


def test_the_module_gets_its_real_loader_back(script):
    code = f"""
        import importlib.machinery
        hook.install()
        assert importlib.util.find_spec("{MODEL}").loader.get_source("{MODEL}") == "finished = True"
        import {MODEL} as module
        assert type(module.__loader__) is type(module.__spec__.loader) is importlib.machinery.SourceFileLoader
    """
    assert script(code) == MODEL


def test_reloading_patches_again_and_starts_once(script):
    code = f"hook.start(); import transformers, {MODEL} as m; importlib.reload(m); importlib.reload(transformers)"
    assert script(code, LIGER_KERNELS="all") == f"started {MODEL} {MODEL}"


def test_import_errors_are_the_modules_own(script):
    code = """
        hook.install()
        for name in ("modeling_missing", "modeling_broken"):
            try:
                importlib.import_module("transformers.models.toy." + name)
            except Exception as error:
                calls.append(type(error).__name__)
    """
    assert script(code) == "ModuleNotFoundError KeyError"


@pytest.mark.parametrize("order", ["theirs(); hook.install()", "hook.install(); theirs()"])
def test_another_tools_import_hook_still_fires(script, order):
    code = f"""
        import wrapt
        theirs = lambda: wrapt.register_post_import_hook(lambda module: calls.append("theirs"), "{MODEL}")
        {order}
        import {MODEL} as module
        assert type(module.__loader__) is importlib.machinery.SourceFileLoader
    """
    assert sorted(script(code).split()) == ["theirs", MODEL]


@pytest.mark.parametrize("first", ["hook.install()", "import transformers.dynamic_module_utils; hook.install()"])
def test_remote_code_is_patched_though_no_finder_sees_it(script, first):
    code = f"""
        {first}
        from transformers import dynamic_module_utils
        hook.install()
        assert dynamic_module_utils.get_class_in_module("transformers_modules.toy.model").__name__ == "Model"
        hook.uninstall()
        dynamic_module_utils.get_class_in_module("transformers_modules.toy.later")
    """
    assert script(code) == "transformers_modules.toy.model"


@pytest.mark.parametrize(
    ("variables", "message"),
    [
        ({"LIGER_KERNELS": "rmsnorm"}, "LIGER_KERNELS: unknown kernel 'rmsnorm'; did you mean 'rms_norm'?"),
        ({"LIGER_KERNELS": "all", "LIGER_REPORT": "no/such/folder.json"}, "LIGER_REPORT: cannot write the report"),
    ],
)
def test_a_bad_setting_stops_only_a_program_that_imports_transformers(script, variables, message):
    result = script("hook.start(); print('running', flush=True); import transformers", runner=run, **variables)
    assert (result.returncode, result.stdout) == (1, "running\n")
    assert message in result.stderr


def test_asking_whether_transformers_exists_imports_nothing_heavy(script):
    code = """
        hook.start()
        assert importlib.util.find_spec("transformers")
        calls += {"torch", "triton", "wrapt", "transformers", "liger_autopatch.config"} & set(sys.modules)
    """
    assert script(code, LIGER_KERNELS="all") == ""
