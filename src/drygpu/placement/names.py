"""Translating a checkpoint's names into a model's, where the two were wrapped differently."""

from __future__ import annotations

from collections import OrderedDict, defaultdict
from collections.abc import Iterable, Mapping
from typing import Any

from torch import nn

from drygpu.placement.wrappers import wrapped_child

_WRAPPER_PARTS = frozenset({"module", "_orig_mod", "_fsdp_wrapped_module", "_checkpoint_wrapped_module"})
_WRAPPER_METADATA = {"version": 1}

_Tree = dict[str, "_Tree"]


def bare(key: str) -> str:
    """The key without the parts that wrappers add."""
    *path, last = key.split(".")
    return ".".join([*(part for part in path if part not in _WRAPPER_PARTS), last])


def renamed(saved: Mapping[str, Any], wanted: Iterable[str], model: nn.Module) -> Mapping[str, Any]:
    """The saved weights and their versions as `model` would name them. Keys that it lacks are kept for its hooks."""
    keys = [key for key in saved if isinstance(key, str)]
    theirs, ours = _tree(keys), _tree(wanted)
    names = {key: _translate(key, theirs, ours) for key in keys}
    if len(set(names.values())) < len(names):
        names = {}  # one entry would replace another
    result: Any = OrderedDict((names.get(key, str(key)), value) for key, value in saved.items())
    if (metadata := getattr(saved, "_metadata", None)) is not None:
        result._metadata = _translate_metadata(metadata, model)
    return result


def _tree(keys: Iterable[str]) -> _Tree:
    root: _Tree = {}
    for key in keys:
        node = root
        for part in key.split("."):
            node = node.setdefault(part, {})
    return root


def _translate(key: str, theirs: _Tree, ours: _Tree) -> str:
    path = []
    for part in key.split("."):
        is_alone, theirs = len(theirs) == 1, theirs[part]
        may_be_wrapper = part in _WRAPPER_PARTS and bool(theirs)
        if may_be_wrapper and is_alone:
            continue
        while inner := _wrapper_to_enter(ours, part):
            path.append(inner)
            ours = ours[inner]
        if part in ours or not may_be_wrapper:  # beside other names, `module` may be a real child
            path.append(part)
            ours = ours.get(part, {})
    return ".".join(path)


def _wrapper_to_enter(node: _Tree, part: str) -> str | None:
    for name in sorted(_WRAPPER_PARTS.intersection(node)):
        if node[name] and (len(node) == 1 or (part not in node and part in node[name])):
            return name
    return None


def _translate_metadata(metadata: Mapping[str, Any], model: nn.Module) -> Mapping[str, Any]:
    """`_metadata` has an entry for each module, wrappers included, and a layer must not be given its wrapper's."""
    modules = dict(model.named_modules(remove_duplicate=False))
    if modules.keys() == metadata.keys():
        return metadata
    ours = _by_bare_path(path for path, module in modules.items() if wrapped_child(module) is None)
    versions = {path: {"version": module._version} for path, module in modules.items()}
    result = {}
    for name, paths in _by_bare_path(metadata).items():
        own = ours.get(name, [name])
        count = min(len(own), len(paths))
        pairs = zip(_without_wrappers(own, versions, count), _without_wrappers(paths, metadata, count), strict=True)
        result.update({path: metadata[saved] for path, saved in pairs})
    return result


def _by_bare_path(paths: Iterable[str]) -> dict[str, list[str]]:
    """The paths that differ only in wrapper parts, from the outermost to the innermost."""
    groups = defaultdict(list)
    for path in sorted(paths, key=lambda path: len(path.split(".")) if path else 0):
        groups[bare(f"{path}.").removesuffix(".")].append(path)
    return groups


def _without_wrappers(paths: list[str], metadata: Mapping[str, Any], count: int) -> list[str]:
    """Keep `count` of the paths. Outer ones are dropped, starting with those that have only a wrapper's metadata."""
    surplus = sorted(paths[:-1], key=lambda path: metadata[path] != _WRAPPER_METADATA)[: len(paths) - count]
    return [path for path in paths if path not in surplus]
