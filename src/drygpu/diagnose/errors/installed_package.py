"""A bug may lie in an installed package, and then the user's line that calls it is not to blame."""

from __future__ import annotations

import dataclasses
import linecache
from collections.abc import Callable

from drygpu.diagnose.failure import Failure
from drygpu.findings import Finding, Location
from drygpu.protocol.snapshot import History, Thing

Rule = Callable[[Failure], Finding | None]

# These are wrong whoever calls the package. In the other kinds, the package may only be doing as it was told.
_OWN_FAULTS = {"discarded-move", "factory-without-device", "hardcoded-device", "move-to-none"}
_OWN_FAULTS |= {"unregistered-module", "unregistered-tensor"}


def looking_inside(rule: Rule) -> Rule:
    """Runs a rule twice. The second time, the packages that were involved count as the user's own code."""

    def explain(failure: Failure) -> Finding | None:
        found = rule(failure)
        if found is None or not (files := _package_files(failure)):
            return found
        inside = rule(_widened(failure, files))
        if inside is None or inside.cause is None or inside.cause.file not in files:
            return found
        if inside.kind in _OWN_FAULTS:
            message = f"{inside.message} That line is in an installed package."
            return failure.finding(inside.kind, message, inside.cause, inside.fix, inside.related, inside.detail)
        place = Location(inside.cause.file, inside.cause.line, "it leads to this line of an installed package")
        return dataclasses.replace(found, related=(*found.related, place))

    return explain


def _package_files(failure: Failure) -> set[str]:
    """Those on the stack below the user's code, and those that built or moved a part of a model."""
    frames = failure.snapshot.errors[failure.index].frames
    first = next((place for place, frame in enumerate(frames) if frame.user), 0)
    lines = [each.inside for thing in failure.objects for each in thing.history.assigned.values()]
    lines += [each.inside for thing in failure.objects for each in thing.history.moves]
    return {frame.site.file for frame in frames[first:] if frame.package} | {line.file for line in lines if line}


def _widened(failure: Failure, files: set[str]) -> Failure:
    snapshot, error = failure.snapshot, failure.snapshot.errors[failure.index]
    frames = [frame._replace(user=frame.user or frame.site.file in files) for frame in error.frames]
    # Whatever a running package allocates has the user's calling line as its origin, which would mislead.
    calling = {
        frame.site for place, frame in enumerate(error.frames) if any(each.package for each in error.frames[place:])
    }

    def widen(thing: Thing) -> Thing:
        history = thing.history
        assigned = {name: each._replace(site=each.inside or each.site) for name, each in history.assigned.items()}
        moves = [each._replace(site=each.inside or each.site) for each in history.moves]
        inside: History = dataclasses.replace(history, assigned=assigned, moves=moves)
        return dataclasses.replace(thing, history=inside, origin=None if thing.origin in calling else thing.origin)

    texts = {**snapshot.sources, **{file: "".join(linecache.getlines(file)) for file in sorted(files)}}
    things = list(map(widen, snapshot.things))
    wide = dataclasses.replace(snapshot, errors=[error._replace(frames=frames)], things=things, sources=texts)
    written = dataclasses.replace(failure.written, event=failure.written.event._replace(snapshot=wide))
    return Failure(written, failure.run, 0, failure.outer)
