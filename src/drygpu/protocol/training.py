"""What the runs of `drygpu compare` write down about their training, and how each is told to behave.

Each run has a folder with one trace for each rank. A trace is written and read one event at a time.
"""

from __future__ import annotations

import os
import pickle
from collections.abc import Hashable, Iterator, Mapping, Sequence
from typing import Any, Literal, NamedTuple

from drygpu.protocol.site import CallStack, Site

WIDTH = 127  # of a sketch. It estimates a distance within a tenth, and as a prime it lines up with no layer's rows
Sketch = Sequence[float]  # a linear projection of a tensor, so that the sketches of its shards add up to its own
# "other" is a tensor of a model that no optimizer holds, such as a teacher or a moving average.
Role = Literal["trained", "frozen", "buffer", "other"]


class Plan(NamedTuple):
    """How a run is to behave. The baseline runs second, and copies from the first run all that may rightly differ."""

    follows: str | None = None  # the folder of the first run
    # It may take the batches of the first run's ranks, "merged" or "in turn", or have its own "joined".
    batches: Literal["own", "merged", "in turn", "joined"] = "own"
    factor: int = 1  # how many batches are taken in turn, or joined
    one_seed: bool = False  # for all ranks, and not one for each
    nudge: float = 0.0  # the relative size of a random change to the first weights


class Region(NamedTuple):
    """Where a shard lies. With `flat`, offset and size count the elements of the flattened tensor."""

    offset: tuple[int, ...]
    size: tuple[int, ...]
    flat: bool = False


class Part(NamedTuple):
    piece: Hashable  # ranks that name the same piece hold copies, and different pieces add up
    sketch: Sketch


Parts = Mapping[str, Part]  # by the tensor's name


class Entry(NamedTuple):
    """A tensor as training begins."""

    name: str
    shape: tuple[int, ...]  # of the whole
    role: Role
    loaded: Site | None  # the line that read it from a checkpoint
    made: Site | None
    dtype: str
    region: Region
    sketch: Sketch  # before the baseline takes the first run's values
    file: str  # with its bytes, in the first run


class Start(NamedTuple):
    entries: list[Entry]
    is_seeded: bool  # by the program itself


class Links(NamedTuple):
    """The baseline's name for each of the first run's tensors, by rank and name."""

    names: dict[tuple[int, str], str]
    unmatched: list[str]  # its own trained parameters that the first run lacks
    guessed: list[str]  # split by the program itself, in a way that their values did not confirm
    taken: set[str]  # given the first run's values


Happening = Literal[
    "cut",  # a collective without a backward pass got a tensor that needs a gradient, or gathered features
    "function",  # the `forward` of a custom Function called a collective, with the line that applied it
    "reduction",  # a collective during or after a backward pass, with whether it is during one
    "mean loss",  # with the number of values that it averages
    "replicated",  # with the sketch of a gradient that DTensor takes to be equal on all ranks
    "pipeline",  # with what the schedule divides the gradients by, and its number of microbatches
    "scheduler",  # with its class's name
    "zeroed",  # the gradients, between two backward passes
    "clipped early",  # between two backward passes
    "noise",  # a random draw between the model's input and the backward pass
    "skipped",  # a step, by a gradient scaler
    "evaluation mode",  # of the model in training, with the line that switched it
    "loaded",  # a module's or an optimizer's state, with which of the two
]


class Clue(NamedTuple):
    """Something that happened in a step and may explain a difference."""

    what: Happening
    line: Site | None
    value: Any = None


class Samples(NamedTuple):
    """What a model's first layer was given."""

    histogram: Sequence[int] = ()  # of the values. It does not depend on their order, layout or split
    rows: Sequence[int] = ()  # a checksum of each
    line: Site | None = None
    dealer: Site | None = None  # where the latest loader's sampler was built, or else the loader


class Step(NamedTuple):
    """One step of an optimizer, with all that happened since the last."""

    site: CallStack
    built: Site | None  # the optimizer
    is_adaptive: bool
    continues: bool  # another optimizer has just stepped on the same gradients
    rounding: float  # the epsilon of the coarsest dtype in use
    samples: Samples
    backward: CallStack
    backwards: int
    loss: float  # the sum of the numbers at which those passes began
    after_backward: Parts  # the gradients, in the first steps only
    clipped: Site | None
    unclipped: Parts
    gradients: Parts
    settings: Mapping[str, Mapping[str, float]]  # the optimizer's, for each parameter that it holds
    own_rate: float | None  # the highest that the program set, if the baseline took the first run's instead
    before: Parts  # all tensors. Late in a run, most steps leave this out
    after: Parts  # those that the optimizer holds
    clues: list[Clue]


PRINTED = 0  # the column of a Read whose numbers are Python's own, and were printed


class Read(NamedTuple):
    """The program took numbers out of a tensor."""

    line: Site
    values: tuple[float, ...] | None  # None where a line reads too often to be a summary
    is_reduced: bool  # the tensor itself has been through a collective
    follows_evaluation: bool


class Combined(NamedTuple):
    """The program called a collective that may combine the ranks' metrics."""

    line: Site


class Evaluated(NamedTuple):
    """A model ran without gradients, and not as part of a step."""

    samples: Samples


class Differentiated(NamedTuple):
    """The program has made a backward pass."""


class Changed(NamedTuple):
    """What was done to make the runs alike."""

    what: Literal["dropout", "noise", "batch norm", "synchronized batch norm", "scaler", "weights", "order", "size"]
    numbers: tuple[int, ...] = ()  # the new one, and for a batch's size the old one


class Coverage(NamedTuple):
    """One epoch of the first run, against what the baseline's own sampler deals."""

    dataset: str
    dealt: int
    distinct: int
    own_dealt: int
    own_distinct: int
    batch: int


class Dealing(NamedTuple):
    """A loader took batches by index. `subset` is a checksum of the indices that a Subset picks."""

    dataset: str
    dealer: Site | None
    subset: int | None
    split: Site | None  # where the Subset was made


class Texts(NamedTuple):
    """The user's source files, by path."""

    files: dict[str, str]


class Wrote(NamedTuple):
    """The run made a file or a folder that did not exist."""

    path: str
    is_result: bool  # a checkpoint, or anything written after training began


class Renamed(NamedTuple):
    """The run gave another name to a file that it had not made."""

    source: str
    target: str


def append(path: str, event: object) -> None:
    with open(path, "ab", buffering=0) as file:
        data = pickle.dumps(event, protocol=5)
        if file.write(data) != len(data):
            raise OSError(f"{path} could not be written in full")


def events(path: str) -> Iterator[Any]:
    with open(path, "rb") as file:
        while file.peek(1):
            yield pickle.load(file)


def path_of(folder: str, what: str, rank: int = 0) -> str:
    return os.path.join(folder, f"{what}.{rank}")


def paths_of(folder: str, what: str) -> dict[int, str]:
    """Each rank's file of that name, by rank."""
    found = (name.rpartition(".") for name in os.listdir(folder))
    return {rank: path_of(folder, what, rank) for rank in sorted(int(end) for stem, _, end in found if stem == what)}
