"""Makes, or brings up to date, one environment of `make test-versions`.

It runs as a script on any Python and needs nothing installed. The package itself is left out of the environment: the
tests import it from their own checkout, so several checkouts can share one folder.
"""

import argparse
import re
import shutil
import subprocess
import sys
import venv
from pathlib import Path

PYPROJECT = Path(__file__).resolve().parents[2] / "pyproject.toml"
# What the subset needs beyond the package's own dependencies.
TEST_TOOLS = ["accelerate", "hypothesis", "peft", "pillow", "pytest", "pytest-timeout", "pytest-xdist"]
SHOWN = ("torch", "triton", "transformers", "wrapt", "peft")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "end", choices=("lowest", "newest"), help="which end of the versions that pyproject.toml allows"
    )
    parser.add_argument("--folder", type=Path, required=True, help="the environment is made in FOLDER/END")
    parser.add_argument("--newest-python", required=True, metavar="X.Y")
    options = parser.parse_args()
    folder, is_lowest = options.folder.resolve(), options.end == "lowest"
    version = lowest_python() if is_lowest else options.newest_python
    python = folder / options.end / "bin" / "python"
    if version_of(python) != version:
        run(find_python(version, folder), "-m", "venv", "--clear", "--without-pip", folder / options.end)

    uv_pip, target = [find_uv(folder), "pip"], ["--quiet", "--python", python]
    resolution = "lowest-direct" if is_lowest else "highest"
    # The dependencies are pinned first, so that no test tool can move them.
    pins = folder / f"{options.end}.txt"
    run(*uv_pip, "compile", *target, "--upgrade", "--no-deps", "--resolution", resolution, PYPROJECT, "-o", pins)
    if not is_lowest:
        # Left to choose, the resolver takes the triton that this torch pins.
        pins.write_text(re.sub(r"(?m)^triton==.*$", "triton", pins.read_text()))
    run(*uv_pip, "install", *target, "--upgrade", "-r", pins, *TEST_TOOLS)

    versions = f"from importlib.metadata import version; print(*(n + ' ' + version(n) for n in {SHOWN}), sep=', ')"
    print(f"{options.end}: Python {version}, {run(python, '-c', versions)}")


def lowest_python():
    return re.search(r'(?m)^requires-python = ">=(\d+\.\d+)', PYPROJECT.read_text(encoding="utf-8"))[1]


def version_of(python):
    """None if it does not start, as a pyenv shim for a version that is not selected does not."""
    try:
        command = [python, "-c", "import sys; print(*sys.version_info[:2], sep='.')"]
        return subprocess.run(command, capture_output=True, text=True).stdout.strip() or None
    except OSError:
        return None


def find_python(version, folder):
    prefix = folder / f"python{version}"
    for candidate in (f"python{version}", prefix / "bin" / "python"):
        if version_of(candidate) == version:
            return candidate
    if not shutil.which("micromamba"):
        sys.exit(
            f"Python {version} is missing: put python{version} on PATH, or install micromamba, which can fetch it."
        )
    run("micromamba", "create", "--yes", "--quiet", "--prefix", prefix, "-c", "conda-forge", f"python={version}")
    return prefix / "bin" / "python"


def find_uv(folder):
    """pip cannot be asked for the lowest versions; uv can."""
    own = folder / "uv" / "bin" / "uv"
    if not own.exists() and not shutil.which("uv"):
        venv.create(folder / "uv", with_pip=True)
        run(own.with_name("python"), "-m", "pip", "install", "--quiet", "uv")
    return shutil.which("uv") or own


def run(*command):
    arguments = [str(part) for part in command]
    result = subprocess.run(arguments, stdout=subprocess.PIPE, text=True)
    if result.returncode:
        sys.exit(f"{result.stdout}This failed: {' '.join(arguments)}")
    return result.stdout.strip()


if __name__ == "__main__":
    main()
