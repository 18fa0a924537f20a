"""Expectations that are written in TOML: a piece of code runs, or raises an error of some class and words."""

from __future__ import annotations

import re
import sys
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib


def read(name: str) -> dict[str, Any]:
    return tomllib.loads((Path(__file__).parent.parent / name).read_text(encoding="utf-8"))


def check(code: Callable[[], object], expectation: Mapping[str, Any]) -> str:
    """The verdict "ok" if the expectation holds, or else what happened."""
    wanted = expectation.get("raises", "").rpartition(".")[2]
    try:
        code()
    except Exception as error:
        classes = [kind.__name__ for kind in type(error).__mro__]
        if wanted in classes and re.search(expectation["regex"], str(error)):
            return "ok"
        return f"{classes[0]}: {' '.join(str(error).split())[:160]}" + (
            f", where {wanted} was expected" if wanted else ""
        )
    return f"no error, where {wanted} was expected" if wanted else "ok"
