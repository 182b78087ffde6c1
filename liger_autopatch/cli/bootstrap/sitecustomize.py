"""Does the `.pth` file's job where Python reads none, then runs the `sitecustomize` that this one hides.

`liger-run` puts this folder first on PYTHONPATH, so every interpreter below it runs this file, whatever it has
installed.
"""

import os
import sys
from importlib.util import find_spec, module_from_spec, spec_from_file_location

_HERE = os.path.dirname(os.path.abspath(__file__))


def _make_package_importable() -> bool:
    """An interpreter without the package borrows the copy that holds this file, if it has wrapt to run it with."""
    if find_spec("liger_autopatch"):
        return True
    package = os.path.dirname(os.path.dirname(_HERE))
    spec = spec_from_file_location("liger_autopatch", os.path.join(package, "__init__.py"))
    if spec is None or spec.loader is None or not find_spec("wrapt"):
        return False
    sys.modules[spec.name] = module_from_spec(spec)
    spec.loader.exec_module(sys.modules[spec.name])
    return True


def _start() -> None:
    if not _make_package_importable():
        if find_spec("transformers"):
            sys.stderr.write(f"liger-run: liger-autopatch is not installed for {sys.executable}; it runs stock code\n")
        return
    if os.environ.get("LIGER_KERNELS"):
        from liger_autopatch import hook

        hook.start()
    if os.environ.get("_LIGER_COMPARE"):
        from liger_autopatch.cli import step_recorder

        step_recorder.start()


def _run_hidden_sitecustomize() -> None:
    sys.path[:] = [entry for entry in sys.path if os.path.abspath(entry) != _HERE]
    ours = sys.modules.pop("sitecustomize")
    try:
        import sitecustomize  # noqa: F401
    except ModuleNotFoundError as error:
        if error.name != "sitecustomize":
            raise
    finally:
        sys.modules.setdefault("sitecustomize", ours)


if __name__ == "sitecustomize":
    try:
        _run_hidden_sitecustomize()  # This comes first, since it may be what puts our package on the path.
    finally:
        _start()
