"""The first run writes down the indices of its batches, and the baseline's loaders deal the same ones."""

from __future__ import annotations

import collections
import functools
import itertools
import operator
import os
import zlib
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any, NamedTuple

import torch.distributed as dist
from torch.utils.data import DataLoader, DistributedSampler, IterableDataset, Subset
from torch.utils.data._utils.fetch import _MapDatasetFetcher

from drygpu.machine import patch
from drygpu.machine.compare import noise, tensors, trace
from drygpu.machine.observe import history
from drygpu.protocol import records, training
from drygpu.protocol.site import Site
from drygpu.protocol.training import Changed, Coverage, Dealing

Batch = list[int]
_TRAINED, _ENDED = "trained", "ended"  # these stand among the batches in a pass's file


class _Sizes(NamedTuple):
    """The first event in a pass's file."""

    batch: int | None
    length: int | None


_names: dict[int, tuple[int, str]] = {}  # by the id of a data set: its length and its name in both runs
_namesakes: collections.Counter[int] = collections.Counter()
_passes: collections.Counter[str] = collections.Counter()
_unmarked: dict[str, bool] = {}  # the passes that have dealt since the last backward pass, and whether they have ended
dealer: Site | None = None  # of the latest batch
is_enlarged = False  # the baseline's batch, beyond what the program asked for


def install() -> None:
    patch.observe(DataLoader, "__init__", after=_built)
    patch.observe(DataLoader, "__iter__", before=_beginning)
    for kind in (DistributedSampler, Subset):
        patch.observe(kind, "__init__", after=tensors.note_maker)
    patch.wrap(DataLoader, "_index_sampler", lambda plain: property(functools.partial(_sampler, plain.fget)))
    patch.wrap(_MapDatasetFetcher, "fetch", _seeded_by_index)


def mark_training() -> None:
    """A pass that has ended may have dealt this batch all the same, if it is the latest and loads ahead."""
    for path, has_ended in list(_unmarked.items()):
        if (not has_ended or path == next(reversed(_unmarked))) and records.is_new(_TRAINED, path):
            training.append(path, _TRAINED)
    _unmarked.clear()


def _built(caller: FrameType, result: None, loader: Any, *arguments: Any, **named: Any) -> None:
    """A data set is known by its length, and by how many of that length were given to a loader before it."""
    dataset = loader.dataset
    if isinstance(dataset, IterableDataset) or (length := _length(dataset)) is None:
        return
    if _names.get(id(dataset), (None,))[0] != length:
        _namesakes[length] += 1
        _names[id(dataset)] = length, f"{length}-{_namesakes[length]}"


def _length(sized: Any) -> int | None:
    try:
        return len(sized)
    except (TypeError, NotImplementedError):
        return None


def _sampler(plain: Callable[[Any], Any], loader: Any) -> Any:
    own, known = plain(loader), _names.get(id(loader.dataset))
    if not loader._auto_collation:
        return own
    if trace.plan.batches == "joined":
        return _Joined(own, trace.plan.factor)
    if known is None or isinstance(loader.dataset, IterableDataset):
        return own
    if not trace.plan.follows:
        return _Recording(own, loader, known[1])
    is_alone = int(os.environ.get("WORLD_SIZE", 1)) == 1 and not (dist.is_initialized() and dist.get_world_size() > 1)
    return _Following(own, loader, known[1]) if is_alone and trace.plan.batches != "own" else own


def _dealer_of(loader: Any) -> Site | None:
    batcher = getattr(loader.batch_sampler, "batch_sampler", loader.batch_sampler)  # accelerate wraps it
    return (
        history.made_at(loader.sampler) or history.made_at(getattr(batcher, "sampler", None)) or history.made_at(loader)
    )


def _beginning(caller: FrameType, loader: Any) -> None:
    global dealer
    dealer = _dealer_of(loader)


class _Joined:
    """For a data set that the program itself divides among the ranks, so that its indices mean nothing here."""

    def __init__(self, own: Any, count: int) -> None:
        self._own, self._count = own, count

    def __len__(self) -> int:
        return -(-len(self._own) // self._count)

    def __iter__(self) -> Iterator[Any]:
        global is_enlarged
        batches, is_enlarged = iter(self._own), True
        while some := list(itertools.islice(batches, self._count)):
            trace.remark(Changed("size", (len(some[0]) * self._count, len(some[0]))))
            yield [index for batch in some for index in batch]


class _Recording:
    def __init__(self, own: Any, loader: Any, name: str) -> None:
        self._own, self._name, self._line = own, name, _dealer_of(loader)
        self._size: int | None = getattr(own, "batch_size", None)
        self._subset = loader.dataset if isinstance(loader.dataset, Subset) else None

    def __len__(self) -> int:
        return len(self._own)

    def _passes_made(self) -> int:
        """Also by an earlier process of this rank, as when a command trains and then resumes."""
        while os.path.exists(self._path(_passes[self._name] + 1)):
            _passes[self._name] += 1
        return _passes[self._name]

    def _path(self, number: int) -> str:
        return training.path_of(trace.folder, f"pass-{self._name}-{number}", trace.rank())

    def _begin_pass(self) -> int:
        number = self._passes_made() + 1
        self._write(self._path(number), _Sizes(self._size, _length(self._own)))
        return number

    def __iter__(self) -> Iterator[Any]:
        global dealer
        path = self._path(self._begin_pass())
        subset = None if self._subset is None else zlib.crc32(repr(_plain(self._subset.indices)).encode())
        trace.remark(Dealing(self._name, self._line, subset, history.made_at(self._subset)))
        for batch in self._own:
            self._write(path, _plain(batch))
            _unmarked.pop(path, None)
            _unmarked[path], dealer = False, self._line
            yield batch
        self._write(path, _ENDED)
        if path in _unmarked:
            _unmarked[path] = True

    @staticmethod
    def _write(path: str, event: object) -> None:
        with records.guard("recording a batch"):
            training.append(path, event)


def _plain(batch: Any) -> Batch | None:
    try:
        return [operator.index(each) for each in batch]
    except TypeError:
        return None


class _Pass(NamedTuple):
    """What the first run's ranks were dealt. Ranks with equal batches, as in tensor parallelism, count as one."""

    sizes: _Sizes
    shards: list[list[Batch]]
    trained: bool
    ended: bool

    def batches(self) -> list[Batch]:
        rows = [[batch for batch in row if batch] for row in itertools.zip_longest(*self.shards)]
        if trace.plan.batches == "in turn":
            return [batch for row in rows for batch in row]
        return [[index for batch in row for index in batch] for row in rows]

    def fits(self, size: int | None) -> bool:
        """Whether a loader with that batch size is this one. Under DataParallel, the size may grow with the GPUs."""
        theirs, count = self.sizes.batch, len(self.shards)
        if size is None or theirs is None:
            return size == theirs
        return size in (theirs, theirs * count) or (count == 1 and theirs % size == 0)


@functools.lru_cache(maxsize=4)
def _recorded(name: str) -> _Pass | None:
    listed = [list(training.events(path)) for path in training.paths_of(trace.plan.follows or "", name).values()]
    if not listed or any(None in events for events in listed):
        return None
    shards: list[list[Batch]] = []
    for events in listed:
        if (batches := [each for each in events if isinstance(each, list)]) not in shards:
            shards.append(batches)
    return _Pass(listed[0][0], shards, _TRAINED in listed[0], all(_ENDED in events for events in listed))


class _Following(_Recording):
    """An evaluation keeps its own samples, so that those which the first run repeats or drops show in its metrics."""

    def _followed(self, number: int) -> _Pass | None:
        name = f"pass-{self._name}-{number}"
        known = _recorded(name) if os.path.exists(training.path_of(trace.plan.follows or "", name)) else None
        return known if known and known.trained and known.fits(self._size) else None

    def __len__(self) -> int:
        """That of the next pass that this loader could make, or else of the latest."""
        done = self._passes_made()
        for known in map(self._followed, (done + 1, done + 2, done, done - 1)):
            if known and known.sizes.length is not None:
                return known.sizes.length * (len(known.shards) if trace.plan.batches == "in turn" else 1)
        return len(self._own)

    def __iter__(self) -> Iterator[Any]:
        global is_enlarged
        known = self._followed(self._begin_pass())
        if known is None or not (batches := known.batches()):
            yield from self._own
            return
        if self._size and len(batches[0]) > self._size:
            is_enlarged = True
            trace.remark(Changed("size", (len(batches[0]), self._size)))
        # The own sampler runs too, since it may draw from the generators that the program goes on to use.
        own = (index for batch in self._own for index in batch)
        dealt = [index for batch in batches for index in batch]
        mine = _plain(own if known.ended else itertools.islice(own, len(dealt))) or []
        if set(mine[: len(batches[0])]) != set(batches[0]):
            trace.remark(Changed("order"))
        if known.ended:
            counts = (len(dealt), len(set(dealt)), len(mine), len(set(mine)))
            trace.remark(Coverage(self._name, *counts, len(batches[0])))
        yield from batches
        if not known.ended:
            yield from self._own


def _seeded_by_index(plain: Callable[[Any, Any], Any]) -> Callable[[Any, Any], Any]:
    """A sample's random augmentation must not depend on the rank or the worker that loads it."""

    @functools.wraps(plain)
    def fetch(self: Any, indices: Any) -> Any:
        dataset = self.dataset
        while type(dataset) is Subset:
            dataset = dataset.dataset
        if not self.auto_collation or getattr(dataset, "__getitems__", None) or _plain(indices) is None:
            return plain(self, indices)
        samples = []
        with noise.seeds_kept() as seed:
            for index in indices:
                seed(operator.index(index) % 2**32)
                samples.append(self.dataset[index])
        return self.collate_fn(samples)

    return fetch
