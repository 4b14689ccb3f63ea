"""The build step. It copies the scripts into unet_kit/, and rewrites their imports to match.

So the wheel installs no top-level `data` or `train` that could clash with a user's own modules.
"""

import re
import shutil
from pathlib import Path

from setuptools import setup
from setuptools.command.build_py import build_py

SCRIPTS = "data loss phantom train evaluate stats convert predict figures".split()


class Build(build_py):
    def run(self) -> None:
        shutil.rmtree(self.build_lib, ignore_errors=True)  # or files of an older build would ship
        super().run()
        if self.editable_mode:  # the checkout itself goes on the path
            return
        package = Path(self.build_lib, "unet_kit")
        shutil.copytree("weights", package / "weights", ignore=shutil.ignore_patterns("*.py"))
        for script in SCRIPTS:
            shutil.copy(f"{script}.py", package)

        names = "|".join(SCRIPTS)
        for path in package.rglob("*.py"):
            code = path.read_text("utf-8")
            code = re.sub(rf"(?m)^(lazy )?import ({names})\b", r"\1from unet_kit import \2", code)
            code = re.sub(rf"(?m)^(lazy )?from ({names}) ", r"\1from unet_kit.\2 ", code)
            path.write_text(code, "utf-8")


setup(cmdclass={"build_py": Build})
