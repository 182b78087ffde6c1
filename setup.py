"""Ships `liger_autopatch.pth` beside the package, which `pyproject.toml` cannot express."""

import os

from setuptools import setup
from setuptools.command.build_py import build_py

PTH = "liger_autopatch.pth"


class BuildWithPth(build_py):
    def run(self) -> None:
        super().run()
        # An editable wheel is packed from install_lib and takes nothing from build_lib.
        folder = self.get_finalized_command("install").install_lib if self.editable_mode else self.build_lib
        self.mkpath(folder)
        self.copy_file(PTH, os.path.join(folder, PTH))


setup(cmdclass={"build_py": BuildWithPth})
