"""A quick look at a large library file's text, for the lines from which a finding could start.

Most of a mature library passes tensors from layer to layer and names no device. Walking it takes three times as
long as parsing it and cannot find anything, so only definitions that hold one of these signs are walked. Programs
and small files are always walked whole. Every pattern starts with a literal, which `re` can search for quickly.
"""

from __future__ import annotations

import bisect
import re
from collections.abc import Callable, Iterable, Iterator

SMALL_FILE = 300  # lines

_BRACKETS = r"[^()]*(?:\([^()]*(?:\([^()]*(?:\([^()]*\)[^()]*)*\)[^()]*)*\)[^()]*)*"
_FACTORIES = (
    r"(?:zeros|ones|empty|rand|randn|randint|randperm|full|arange|linspace|logspace|eye|\w+_window|tri[lu]_indices"
)
_FACTORIES += r"|tensor|as_tensor|from_numpy|\w*Tensor)"
_FACTORY = re.compile(rf"torch\.{_FACTORIES}\((?P<arguments>{_BRACKETS})(?P<moved>\)\.(?:to|type_as)\()?")
_REGISTERED = re.compile(r"(?:self\.\w+ = (?:torch\.)?nn\.(?:Parameter|Buffer)|register_buffer|copy_)\([^()]*$")
_EVERYWHERE = re.compile(
    r"\n(?:import torch as |from torch import .*\b[a-z]*(?:zeros|ones|arange|rand|tensor|eye|load)"
    r"|(?:from .* )?import .*\b(?i:device|args|cfg|opt|config|settings)\b|\w*(?i:device|args|cfg|opt|config)\b *[=:])"
)
_SIGNS = [
    re.compile(pattern)
    for pattern in (
        r"cuda(?:\(|:|[\"'][,)]|\.(?:\w*Tensor|set_|current_device))",
        r"\.cpu\(\)(?!\.(?:numpy|tolist|item|detach|float))",
        r"\.to\(\s*[\"']cpu",
        r"\.numpy\((?<!cpu\(\)\.numpy\()",
        r"\.(?:module\b|pin_memory\(|wait_for_everyone|gather_for_metrics|barrier\(|all_gather\(|all_reduce\()",
        r"torch\.(?:load\(|save\(|Generator\(|set_|multiprocessing|distributed\.(?!is_)\w+\()",
        r"optim\.\w+\(",
        r"dist\.(?:all_|broadcast|reduce|gather|scatter|send|recv|new_group|get_rank)",
        r"one_hot\((?!.*\.(?:float|to|type|permute)\()",
        r"sync_dist",
        r"pack_padded_sequence\(",
        r"BCELoss\(",
        r"binary_cross_entropy\(",
        r"device (?:or |is None|is not None else)",
        r"Parameter\(.*\)\.to\(",
    )
]
_CONTAINER = re.compile(r"self\.\w+(?::[^=\n]+)? = (?:[\[{]|\((?:nn\.|[A-Z])|(?:list|dict|tuple|OrderedDict)\()")
_DEFINITION = re.compile(r"def (\w+)\(")
_NUMPY = re.compile(r"np\.(?!zeros|ones|arange|full|empty|linspace)[a-z]\w+\(")
_MOVE = re.compile(r"\.to\(.*\)[ \t]*(?:#.*)?\n")
_LAYER = re.compile(r"nn\.(?:Linear|Conv|Embedding|\w+Norm|LSTM|GRU)\w*\(")
_KEPT_LIST = re.compile(r"self\.\w+ = (\w+s|\w*list)\n")
_TOP_LEVEL = re.compile(r"\n(?:(def|class) (\w+)|[^\s#)])")
_IMPORT = re.compile(r"\nfrom (\.*)([\w.]*) import (\([^)]*\)|.*)")


def lines_with_signs(text: str, helpers_in: Callable[[int, str], frozenset[str]]) -> list[int] | None:
    """The lines, in order, or None if all of the file has to be walked.

    `helpers_in(level, module)` gives `cpu_helpers` for a file that this one imports.
    """
    text = "\n" + text
    if text.count("\n") <= SMALL_FILE or _EVERYWHERE.search(text):
        return None
    factories = list(_cpu_factories(text))
    places = [match.start() for sign in _SIGNS for match in sign.finditer(text)]
    places += [*factories, *_other_signs(text)]
    helpers = _functions_around(text, places)
    for dots, module, names in _IMPORT.findall(text):
        if re.search(r"\b[a-z_]", names):
            helpers |= helpers_in(len(dots), module).intersection(re.findall(r"\w+", names))
    held = [place for place in factories if "self." in _line_before(text, place)]
    for use in (*(f"{name}(" for name in helpers), *(f"({name})" for name in _definitions_around(text, held, "class"))):
        places += _occurrences(text, use)
    for name in _functions_around(text, places) - helpers:  # and what calls those
        places += _occurrences(text, f"{name}(")
    return _line_numbers(text, places)


def cpu_helpers(text: str) -> frozenset[str]:
    """The top-level functions that make a tensor without a device. A call of one is a sign too."""
    text = "\n" + text
    return frozenset(_definitions_around(text, list(_cpu_factories(text)), "def"))


def _cpu_factories(text: str) -> Iterator[int]:
    for match in _FACTORY.finditer(text):
        start = match.start()
        if "device" in match["arguments"] or match["moved"] or _is_in_example(text, start):
            continue
        if not _REGISTERED.search(text, max(start - 100, 0), start):
            yield start


def _other_signs(text: str) -> Iterator[int]:
    if "def forward" in text or ".to(" in text:
        numpy = (match.start() for match in _NUMPY.finditer(text))
        yield from (place for place in numpy if not _is_in_example(text, place))
    if "def forward" in text:
        yield from (match.start() for match in _CONTAINER.finditer(text))
    for match in _MOVE.finditer(text):  # as a statement of its own
        if re.fullmatch(r"\s*[\w.\[\]\"']+", _line_before(text, match.start())):
            yield match.start()
    for match in _LAYER.finditer(text):  # anywhere but straight into an attribute of `self`, or into a Sequential
        if not re.fullmatch(r"\s*(self\.\w+ = .*|(torch\.)?)", _line_before(text, match.start())):
            yield match.start()
    for match in _KEPT_LIST.finditer(text):
        if re.search(rf" {match[1]} = [\[{{]", text[max(match.start() - 2000, 0) : match.start()]):
            yield match.start()


def _is_in_example(text: str, place: int) -> bool:
    return _line_before(text, place).lstrip().startswith((">>>", "...", "#"))


def _occurrences(text: str, part: str) -> Iterator[int]:
    place = text.find(part)
    while place >= 0:
        yield place
        place = text.find(part, place + 1)


def _functions_around(text: str, places: list[int]) -> set[str]:
    """Their names, but for those that nothing calls by name."""
    starts = list(_DEFINITION.finditer(text)) if places else []
    offsets = [start.start() for start in starts]
    names = {starts[before - 1][1] for place in places if (before := bisect.bisect(offsets, place))}
    return {name for name in names if name not in ("forward", "_init_weights") and not name.startswith("__")}


def _line_before(text: str, place: int) -> str:
    return text[max(text.rfind("\n", max(place - 200, 0), place), place - 200) + 1 : place]


def _definitions_around(text: str, places: list[int], keyword: str) -> Iterator[str]:
    starts = list(_TOP_LEVEL.finditer(text)) if places else []
    offsets = [start.start() for start in starts]
    for place in places:
        before = bisect.bisect(offsets, place)
        if before and starts[before - 1][1] == keyword:
            yield starts[before - 1][2]


def _line_numbers(text: str, places: Iterable[int]) -> list[int]:
    lines, line, counted = [], 0, 0
    for place in sorted(places):
        line += text.count("\n", counted, place)
        counted = place
        lines.append(line)
    return lines
