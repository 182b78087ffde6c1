"""Install into empty environments, with no dependencies and no network, and see what a new interpreter does."""

import shutil
import sys
import tarfile
import venv
import zipfile
from importlib import metadata

import pytest

import liger_autopatch
from tests.support.processes import REPOSITORY, output_of, run

setuptools = pytest.importorskip("setuptools", minversion="77")

SOURCES = ("pyproject.toml", "setup.py", "MANIFEST.in", "README.md", "LICENSE", "liger_autopatch.pth")
MODULES = "import sys; print(*sys.modules)"


class Environment:
    def __init__(self, folder, build_tools):
        venv.create(folder, symlinks=True)
        self.folder = folder
        self.python = folder / "bin" / "python"
        self._build_tools = build_tools

    def pip(self, *arguments):
        output_of(sys.executable, "-m", "pip", "--python", self.python, *arguments, PYTHONPATH=self._build_tools)

    def install(self, *arguments):
        self.pip("install", "--no-deps", "--no-index", "--no-build-isolation", "--no-cache-dir", *arguments)

    def run(self, *command, **variables):
        return run(*command, cwd=self.folder, **{"PYTHONPATH": "", **variables})

    def modules_at_start(self, **variables):
        result = self.run(self.python, "-c", MODULES, **variables)
        assert (result.returncode, result.stderr) == (0, "")
        return set(result.stdout.split())


@pytest.fixture(scope="module")
def build_tools(tmp_path_factory):
    """A folder that holds setuptools and nothing else of the test run's environment."""
    folder, distribution = tmp_path_factory.mktemp("build-tools"), metadata.distribution("setuptools")
    for name in {file.parts[0] for file in distribution.files}:
        (folder / name).symlink_to(distribution.locate_file(name))
    return folder


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    folder = tmp_path_factory.mktemp("source")
    for name in SOURCES:
        shutil.copy(REPOSITORY / name, folder)
    skip = shutil.ignore_patterns("__pycache__")
    shutil.copytree(REPOSITORY / "liger_autopatch", folder / "liger_autopatch", ignore=skip)
    return folder


@pytest.fixture(scope="module")
def distributions(source, tmp_path_factory):
    folder = tmp_path_factory.mktemp("dist")
    build = f"from setuptools import build_meta as b; out = {str(folder)!r}; b.build_sdist(out); b.build_wheel(out)"
    output_of(sys.executable, "-c", build, cwd=source)
    return {"wheel": next(folder.glob("*.whl")), "sdist": next(folder.glob("*.tar.gz"))}


@pytest.fixture
def environment(tmp_path, build_tools):
    return Environment(tmp_path / "venv", build_tools)


def git_url(source, folder):
    if not shutil.which("git"):
        pytest.skip("git is not installed")
    shutil.copytree(source, folder, ignore=shutil.ignore_patterns("build", "*.egg-info"))
    identity = ("-c", "user.name=test", "-c", "user.email=test@example.invalid", "-c", "commit.gpgsign=false")
    for arguments in (("init",), ("add", "."), ("commit", "-m", "Add the sources")):
        output_of("git", *identity, *arguments, cwd=folder)
    return f"git+{folder.as_uri()}"


@pytest.mark.parametrize("kind", ["wheel", "sdist", "git", "editable"])
def test_the_pth_works_once_installed_and_goes_on_uninstalling(kind, environment, source, distributions, tmp_path):
    if kind == "editable":
        environment.install("--editable", source)
    else:
        environment.install(git_url(source, tmp_path / "clone") if kind == "git" else distributions[kind])

    unset = environment.modules_at_start()
    assert not [name for name in unset if name.startswith("liger_autopatch")]
    assert environment.modules_at_start(LIGER_KERNELS="") == unset
    # The start-up budget, without a clock: these are all that a program without transformers pays for.
    extra = environment.modules_at_start(LIGER_KERNELS="even a misspelt one") - unset
    assert extra - {"__future__"} == {"liger_autopatch", "liger_autopatch.hook"}
    version = environment.run(environment.folder / "bin" / "liger-run", "--version")
    assert version.stdout == f"liger-autopatch {liger_autopatch.__version__}\n"

    environment.pip("uninstall", "--yes", "liger-autopatch")
    assert not list(environment.folder.rglob("*liger*"))
    assert "liger_autopatch" not in environment.modules_at_start(LIGER_KERNELS="all")


def test_liger_run_works_where_no_pth_is_read_and_the_doctor_says_so(environment, distributions, tmp_path):
    target = tmp_path / "target"
    environment.install("--target", target, distributions["wheel"])
    assert "liger_autopatch" not in environment.modules_at_start(PYTHONPATH=target, LIGER_KERNELS="all")

    liger_run = target / "bin" / "liger-run"
    launched = environment.run(liger_run, environment.python, "-c", MODULES, PYTHONPATH=target)
    assert "liger_autopatch.hook" in launched.stdout.split()

    doctor = environment.run(liger_run, "--doctor", PYTHONPATH=target)
    assert doctor.returncode == 1
    assert "liger_autopatch.pth is not active" in doctor.stdout
    assert "-> pip install torch" in doctor.stdout


def test_the_distributions_hold_every_file(source, distributions):
    package = {path.relative_to(source).as_posix() for path in (source / "liger_autopatch").rglob("*.py")}
    expected = package | {"liger_autopatch.pth", "liger_autopatch/py.typed"}
    with zipfile.ZipFile(distributions["wheel"]) as wheel:
        assert {name for name in wheel.namelist() if ".dist-info/" not in name} == expected
    with tarfile.open(distributions["sdist"]) as sdist:
        assert {name.partition("/")[2] for name in sdist.getnames()} >= expected | set(SOURCES)
