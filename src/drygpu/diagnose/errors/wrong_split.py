"""DataParallel cuts every tensor argument along one dimension and copies everything else, whatever it means."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from typing import Any

from drygpu.diagnose.failure import Failure, Value
from drygpu.diagnose.misplaced import family, spellings
from drygpu.diagnose.reporting import located, warning
from drygpu.diagnose.source import syntax
from drygpu.diagnose.source.flow import Flow
from drygpu.findings import Finding, Location
from drygpu.protocol import observations as seen
from drygpu.protocol.records import Record, of
from drygpu.protocol.snapshot import Split

_KIND = "wrong-split"
_ALONG_TIME_FIX = "Pass `dim=1` to DataParallel, or make the model `batch_first`."
_SHAPE_ERRORS = ("RuntimeError", "ValueError", "IndexError", "AssertionError")
_SHAPES = re.compile(r"\bsizes?\b|shape|batch_size|dimension|lengths", re.I)


def explain(failure: Failure) -> Finding | None:
    gathering = failure.library_frame("parallel/scatter_gather.py", "gather_map") is not None
    inside = gathering or family.replica_device(failure) is not None
    wrappers = [value for value in failure.objects if value.is_a("DataParallel") and value.history.split]
    wrapper = failure.instance("DataParallel") if inside else wrappers[0] if len(wrappers) == 1 else None
    split = wrapper.history.split if wrapper else None
    if not wrapper or not split or split.gpus < 2:
        return None
    if inside and failure.type == "TypeError" and "required positional argument" in failure.headline:
        message = (
            "The batch has fewer rows than there are GPUs, "
            "yet keyword arguments are copied to all, so a replica gets no input."
        )
        return failure.finding(
            _KIND, message, located(split.site), "Pass the arguments by position, or drop the short last batch."
        )
    if not _SHAPES.search(failure.headline) or failure.type not in _SHAPE_ERRORS:
        return None
    if not inside:
        return _sequence_first(failure, wrapper, split)
    return _odd_argument(failure, wrapper, split) or (None if gathering else _whole_batch(failure, wrapper, split))


def _shapes(wrapper: Value, split: Split) -> tuple[int, dict[int | str, list[int]]]:
    dim = wrapper.scalar("dim") or 0
    return dim, {name: list(shape) for name, shape in split.shapes.items() if shape and len(shape) > dim}


def _numbers(failure: Failure) -> set[int]:
    return {int(number) for number in re.findall(r"(?<![\d.])\d+", failure.headline)}


def _wrapped(wrapper: Value) -> Location | None:
    return located(wrapper.made, "the model is wrapped here")


def _odd_argument(failure: Failure, wrapper: Value, split: Split) -> Finding | None:
    """An argument whose size in the dimension that is cut is not the batch's."""
    dim, shapes = _shapes(wrapper, split)
    first = next(iter(shapes.values()), None)
    odd = next((name for name, shape in shapes.items() if first and shape[dim] != first[dim]), None)
    if first is None or odd is None:
        return None
    shape, batch = shapes[odd], first[dim]
    pieces = _cut(shape[dim], split.gpus) | _cut(batch, split.gpus)
    if not pieces & _numbers(failure):
        return None
    if dim == 0 and len(first) > 1 and first[1] in shape[:2] and _has_sequence_first_layer(wrapper):
        return _along_time(failure, wrapper, first)
    name = f"`{odd}`" if isinstance(odd, str) else f"Argument {odd + 1}"
    message = f"{name} has shape {shape}, and DataParallel cuts dimension {dim} as if it were the batch of {batch}."
    call = located(split.site, "it is passed here")
    if batch in shape:
        flow = Flow(failure)
        made = failure.sources.at(split.origins.get(odd))
        if made is not None and spellings.is_move(made, flow):
            made = next(filter(spellings.is_factory, flow.upstream(syntax.receiver(made))), made)
        fix = f"Pass it with the batch in dimension {dim} and transpose it in forward, or make it in forward."
        cause = syntax.where(made) if made else located(split.site)
        return failure.finding(_KIND, message, cause, fix, [call, _wrapped(wrapper)])
    fix = "Make what all replicas share a buffer of the model instead of an argument."
    return failure.finding(_KIND, message, located(split.site), fix, [_wrapped(wrapper)])


def _whole_batch(failure: Failure, wrapper: Value, split: Split) -> Finding | None:
    """A replica's share of the batch meets something that was not cut."""
    dim, shapes = _shapes(wrapper, split)
    parts, batch = split.parts, next((shape[dim] for shape in shapes.values()), 0)
    called, wrapped, numbers = located(split.site), _wrapped(wrapper), _numbers(failure)
    if batch not in numbers or not _cut(batch, parts) & numbers:
        return None
    message = (
        f"Each replica gets {max(_cut(batch, parts))} of the batch's {batch} rows, "
        f"but something in it is sized for all {batch}."
    )
    if batch in split.lists:
        fix = "Pass per-sample values as a tensor: DataParallel hands each replica the whole of a list."
        return failure.finding(_KIND, message, called, fix, [wrapped])
    if sized := _sized_for_batch(failure, batch):
        fix = "Take the batch size from the replica's own input, as in `x.size(0)`."
        return failure.finding(_KIND, message, sized, fix, [located(split.site, "the batch is split here")])
    fix = "Take sizes from the replica's own input, and make what all replicas share a buffer."
    copied = any(shape is None for shape in split.shapes.values())
    square = any(shape.count(batch) > 1 for shape in shapes.values())
    return failure.finding(_KIND, message, called if copied or square else failure.crash, fix, [wrapped])


def _cut(size: int, parts: int) -> set[int]:
    """The sizes of the pieces."""
    most = -(-size // parts)
    return {most, size % most or most} if most else set()


def _sized_for_batch(failure: Failure, batch: int) -> Location | None:
    """The line in the replica that made a tensor with the whole batch's size."""
    entry = max(position for position, frame in enumerate(failure.frames) if frame.function == "_worker")
    values = (value for frame in failure.frames[entry + 1 :] for value in frame.locals.values())
    held = [tensor for value in values for tensor in value.tensors(2)] + failure.operands
    sized = [tensor for tensor in held if batch in tensor.shape[:2] and tensor.origin and not tensor.grad_fn]
    return located(sized[-1].origin) if sized and "lengths" not in failure.headline else None


def _has_sequence_first_layer(wrapper: Value) -> bool:
    return any(module.scalar("batch_first") is False for module in wrapper.modules())


def _sequence_first(failure: Failure, wrapper: Value, split: Split) -> Finding | None:
    """The replicas ran, on half a sequence each, and the gathered result has the batch once for each of them."""
    shape = next((list(shape) for shape in split.shapes.values() if shape and len(shape) > 1), None)
    if not shape or wrapper.scalar("dim") or failure.instance("DataParallel") or not _has_sequence_first_layer(wrapper):
        return None
    numbers = _numbers(failure)
    return _along_time(failure, wrapper, shape) if {shape[1], shape[1] * split.parts} <= numbers else None


def _describe_along_time(shape: list[int]) -> str:
    return f"The input has shape {shape} with the batch second, and DataParallel cuts dimension 0, the sequence."


def _along_time(failure: Failure, wrapper: Value, shape: list[int]) -> Finding:
    return failure.finding(_KIND, _describe_along_time(shape), located(wrapper.made), _ALONG_TIME_FIX)


def check(records: Sequence[Record[Any]]) -> Iterator[Finding]:
    for split in of(seen.SequenceSplit, records):
        message = _describe_along_time(list(split.event.shape))
        yield warning(_KIND, message, located(split.event.site), _ALONG_TIME_FIX, [split.rank])
