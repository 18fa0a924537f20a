"""torch's own operator table, which says what has a CUDA kernel and what the generated device check covers."""

from __future__ import annotations

import functools
import re
from pathlib import Path
from typing import NamedTuple

import torch

from drygpu.settings import SetupError


class Entry(NamedTuple):
    backends: str  # the dispatch keys that have a kernel, each between spaces
    checked: bool  # the generated wrapper wants every tensor on one device
    structured: bool

    def has(self, key: str) -> bool:
        return f" {key} " in self.backends


@functools.cache
def table() -> dict[str, Entry]:
    """Entries by name, such as "add.Tensor".

    The file is YAML, but torch does not depend on a YAML parser, and one would take ten times as long.
    """
    path = Path(torch.__file__).parent.with_name("torchgen") / "packaged/ATen/native/native_functions.yaml"
    try:
        text = re.sub(r"#.*", "", path.read_text(encoding="utf-8"))
    except OSError as error:
        raise SetupError(f"this torch lacks its operator table, {path}. Reinstall torch from a wheel.") from error
    keys = re.compile(r"\n    +(\w[\w, ]*):")
    entries, delegates = {}, {}
    for body in text.split("\n- func: ")[1:]:
        name = body[: body.index("(")]
        backends = " ".join(keys.findall(body)).replace(",", " ") + (" CPU CUDA" if "ufunc_inner_loop" in body else "")
        entries[name] = Entry(f" {backends} ", "NoCheck" not in body, "structured: True" in body)
        if "structured_delegate:" in body:
            delegates[name] = body.split("structured_delegate:")[1].split()[0]
    for name, target in delegates.items():
        inherited = "".join(f"{key} " for key in ("CPU", "CUDA") if entries[target].has(key))
        entries[name] = entries[name]._replace(backends=entries[name].backends + inherited, structured=True)
    return entries


@functools.cache
def schema_of(op: str) -> torch.FunctionSchema:
    name, _, overload = op.partition(".")
    return torch._C._get_schema(name, overload)
