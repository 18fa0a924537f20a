"""Which torch is installed, found without importing it, and whether drygpu supports it."""

from __future__ import annotations

import importlib.util
import re
import sys
from dataclasses import dataclass
from pathlib import Path

from drygpu.settings import SetupError

OLDEST, NEWEST_TESTED = (2, 13), (2, 16)

# What the supported releases do differently, and the first that does it.
CONVOLUTION_CHECKS_DEVICES_FIRST = (2, 16)


@dataclass(frozen=True)
class Torch:
    folder: Path
    version: str
    commit: str

    @property
    def release(self) -> tuple[int, ...]:
        return tuple(int(part) for part in re.findall(r"\d+", self.version)[:2])


def find_torch() -> Torch:
    """This interpreter's torch. A release newer than those tested is tried: the compiler is the judge."""
    if sys.platform not in ("linux", "darwin"):
        raise SetupError("virtual GPUs need Linux or macOS. On Windows, run drygpu inside WSL2.")
    spec = importlib.util.find_spec("torch")
    if spec is None or spec.origin is None:
        raise SetupError(f"PyTorch is not installed for {sys.executable}. Install it there: pip install torch")
    folder = Path(spec.origin).parent
    try:
        text = (folder / "version.py").read_text(encoding="utf-8")
    except OSError as error:
        raise SetupError(f"{folder} is imported as torch but is not PyTorch. Rename or reinstall it.") from error
    fields = dict(re.findall(r"^(\w+)[^=\n]*= *['\"](.*)['\"]", text, re.MULTILINE))
    torch = Torch(folder, fields.get("__version__", "0"), fields.get("git_version", ""))
    if torch.release < OLDEST:
        raise SetupError(
            f"torch {torch.version} is too old: virtual GPUs need {supported()}. "
            "Upgrade torch; `drygpu check` and the library work as they are."
        )
    if fields.get("hip"):
        raise SetupError(f"torch {torch.version} is a ROCm build. Install a CPU or CUDA build of torch.")
    return torch


def since(release: tuple[int, int]) -> bool:
    return find_torch().release >= release


def supported() -> str:
    return "torch {}.{} to {}.{}".format(*OLDEST, *NEWEST_TESTED)
