"""How a layer of a model is named to another process."""

from __future__ import annotations

import itertools
from collections.abc import Iterable

from drygpu.protocol.site import Site

LayerPath = tuple[tuple[str, Site], ...]  # the attributes that lead to a layer, each with the line that set it


def unused_parts(unused: Iterable[str], used: Iterable[str]) -> dict[str, str]:
    """For each unused parameter, the dotted name of the largest part around it that has no used one."""

    def parts(name: str) -> Iterable[str]:
        return itertools.accumulate(name.split("."), "{}.{}".format)

    in_use = {part for name in used for part in parts(name)}
    return {name: next((part for part in parts(name) if part not in in_use), name) for name in unused}
