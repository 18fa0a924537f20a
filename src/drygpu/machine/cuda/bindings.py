"""Replaces members of torch's modules."""

from __future__ import annotations

from typing import Any

import torch


def replace(owner: Any, **members: Any) -> None:
    for name, value in members.items():
        if getattr(value, "__name__", None) == "<lambda>":
            value.__name__ = value.__qualname__ = name
        setattr(owner, name, value)


def bind(**members: Any) -> None:
    replace(torch._C, **members)


def nothing(*args: Any, **kwargs: Any) -> None:
    """For a call whose effect cannot be seen on a virtual GPU."""


def setting(getter: str, setter: str, initial: Any) -> None:
    """A value that can be set and read back, and changes nothing here."""
    held = [initial]
    bind(**{getter: lambda: held[0], setter: lambda value: held.__setitem__(0, value)})
