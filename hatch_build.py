"""Puts compiled cores in the wheel, so that it runs where there is no compiler.

DRYGPU_PREBUILD names the interpreters to compile for, separated like PATH, or is empty for none. Unset, it means
the environment that the build was started from, if that has torch; a failure then only costs the prebuilt core.
"""

from __future__ import annotations

import os
import re
import subprocess
import sys
import sysconfig
import tempfile
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface

_HAS_TORCH = "import importlib.util, sys; sys.exit(importlib.util.find_spec('torch') is None)"
_PREBUILD = """
import pathlib, sys
sys.path.insert(0, sys.argv[1])
from drygpu.machine.start import build
try:
    build.prebuild(pathlib.Path(sys.argv[2]))
except build.SetupError as error:
    sys.exit(str(error))
"""


class PrebuiltCores(BuildHookInterface):
    _folder: tempfile.TemporaryDirectory[str] | None = None

    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        if version == "editable":
            return
        self._folder = tempfile.TemporaryDirectory()
        cores = Path(self._folder.name)
        named = os.environ.get("DRYGPU_PREBUILD")
        for python in _beside() if named is None else filter(None, named.split(os.pathsep)):
            self.app.display_info(f"Compiling the core for {python}")
            if _run(python, _PREBUILD, str(Path(self.root, "src")), str(cores)):
                continue
            if named is not None:
                raise RuntimeError(f"DRYGPU_PREBUILD names {python}, but the core cannot be compiled for it.")
            self.app.display_warning("The wheel will have no prebuilt core. drygpu compiles one on first use.")
        if any(cores.iterdir()):
            build_data["force_include"][str(cores)] = "drygpu/machine/prebuilt"
            build_data["pure_python"] = False
            # Any Python may install it: one that no core fits compiles its own.
            build_data["tag"] = f"py3-none-{re.sub(r'[-.]', '_', sysconfig.get_platform())}"

    def finalize(self, version: str, build_data: dict[str, Any], artifact_path: str) -> None:
        if self._folder:
            self._folder.cleanup()


def _beside() -> list[str]:
    """This interpreter or, since `python -m build` isolates it, the one that made its environment."""
    candidates = [sys.executable]
    settings = Path(sys.prefix, "pyvenv.cfg")
    if settings.exists():
        candidates += re.findall(r"^command = (.+?) -m venv", settings.read_text(encoding="utf-8"), re.MULTILINE)
    if active := os.environ.get("VIRTUAL_ENV"):
        candidates.append(os.path.join(active, "bin", "python"))
    return next(([python] for python in candidates if _run(python, _HAS_TORCH)), [])


def _run(python: str, code: str, *arguments: str) -> bool:
    try:
        return subprocess.run([python, "-I", "-B", "-c", code, *arguments]).returncode == 0
    except OSError:
        return False
