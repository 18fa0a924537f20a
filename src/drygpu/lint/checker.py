"""From files to problems: walks each file with the rules listening, and drops what the user has switched off."""

from __future__ import annotations

import functools
import gc
import multiprocessing
import os
import sys
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from drygpu import collector
from drygpu.config import Config, Suppressions, suppressions
from drygpu.findings import Location
from drygpu.lint.files import is_excluded
from drygpu.lint.flow.project import forget_files
from drygpu.lint.flow.walk import Usage, Walked, walk_file
from drygpu.lint.rule import Found, Problem, announcer
from drygpu.lint.source import Source, Unreadable
from drygpu.protocol.site import Site

FILES_PER_BATCH = 32  # a worker gets neighbours, which tend to import the same files
_MAX_JOBS = 8  # each worker parses the shared imports again, and keeps them in memory


@dataclass
class Result:
    problems: list[Problem] = field(default_factory=list)  # one for each line and kind, in the order of the lines
    unreadable: list[Unreadable] = field(default_factory=list)
    limits: dict[str, list[Location]] = field(default_factory=lambda: defaultdict(list))  # where each was reached
    cpu_only: list[Path] = field(default_factory=list)  # files that would have had findings on a GPU
    files: int = 0
    lines: int = 0


class _Checked(NamedTuple):
    problems: list[Problem]
    walked: Walked


def check(
    paths: Sequence[Path],
    config_of: Callable[[Path], Config],
    contents: Mapping[Path, Source] | None = None,
    *,
    jobs: int | None = None,
) -> Result:
    """Check files, given by absolute paths. `contents` stands in for what is on disk."""
    contents = contents or {}
    forget_files()
    outcomes = _check_files(paths, contents, Usage(), jobs)
    checked = {path: outcome for path, outcome in outcomes.items() if isinstance(outcome, _Checked)}
    # A class was checked on a guess about its use. Where another file shows the real use, check it again.
    usage = _usage({path: outcome.walked for path, outcome in checked.items()})
    doubtful = [
        path
        for path, (problems, walked) in checked.items()
        if problems and (path in usage.cpu_only or walked.usage.exercised != usage.exercised)
    ]
    outcomes |= _check_files(doubtful, contents, usage, jobs)
    result = Result(cpu_only=[path for path in doubtful if path in usage.cpu_only])
    for outcome in outcomes.values():
        if isinstance(outcome, Unreadable):
            result.unreadable.append(outcome)
            continue
        result.problems += outcome.problems
        result.files += 1
        result.lines += outcome.walked.lines
        for limit, place in outcome.walked.limits.items():
            result.limits[limit].append(place)
    result.problems = _wanted(result.problems, config_of, contents)
    return result


def _check_files(
    paths: Sequence[Path], contents: Mapping[Path, Source], usage: Usage, jobs: int | None
) -> dict[Path, _Checked | Unreadable]:
    check_file = functools.partial(_check_file, contents=contents, usage=usage)
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    # A worker has to parse the shared imports for itself, so one is started only for two batches or more.
    jobs = min(jobs or min(cores, _MAX_JOBS), len(paths) // (2 * FILES_PER_BATCH))
    if jobs <= 1:
        return {path: check_file(path) for path in paths}
    from concurrent.futures import ProcessPoolExecutor  # cannot be imported at exit, when a script's report is made

    method = "fork" if sys.platform == "linux" else "spawn"  # macOS's system libraries do not survive a fork
    with ProcessPoolExecutor(jobs, multiprocessing.get_context(method)) as pool:
        return dict(zip(paths, pool.map(check_file, paths, chunksize=FILES_PER_BATCH), strict=True))


def _check_file(path: Path, contents: Mapping[Path, Source], usage: Usage) -> _Checked | Unreadable:
    found: Found = {}
    with collector.paused():  # a syntax tree is very many small objects, which it would scan again and again
        try:
            walked = walk_file(path, contents, usage, functools.partial(announcer, found=found))
        except Unreadable as error:
            return error
        except RecursionError:
            return Unreadable(path, "it is nested too deeply")
        except Exception as error:  # one file must not end the check, and must not pass for clean either
            return Unreadable(path, f"drygpu itself failed on it ({error!r})", remedy="Report this bug of drygpu's")
        finally:
            gc.collect(0)  # the walk's values refer to each other
    return _Checked([problem for kinds in found.values() for problem in kinds.values()], walked)


def _usage(walks: Mapping[Path, Walked]) -> Usage:
    """A file is for the CPU only if a program without a GPU uses it, and no file that names a GPU leads to it."""
    on_gpu: set[Path] = set()
    reached = {path for path, walked in walks.items() if walked.may_use_gpu}
    while reached:
        on_gpu |= reached
        reached = {file for path in reached if path in walks for file in walks[path].imports} - on_gpu
    usages = [walked.usage for walked in walks.values()]
    cpu_only = frozenset().union(*(usage.cpu_only for usage in usages)) - on_gpu
    return Usage(frozenset().union(*(usage.exercised for usage in usages)), cpu_only)


def _wanted(
    problems: list[Problem], config_of: Callable[[Path], Config], contents: Mapping[Path, Source]
) -> list[Problem]:
    """One problem for each line and kind, without those that are switched off."""

    @functools.cache
    def suppressions_of(file: str) -> Suppressions:
        source = contents.get(Path(file)) or Source.read(Path(file))
        return {source.locate(line).line: kinds for line, kinds in suppressions(source.text).items()}

    @functools.cache
    def config_for(path: Path) -> Config | None:
        config = config_of(path.parent)
        return None if is_excluded(path, config) else config

    def is_on(problem: Problem) -> bool:
        config = config_for(problem.path)
        return config is not None and bool(config.keep([problem.finding], suppressions_of))

    # If several walks report one line, an error is kept rather than a warning, whichever file was walked first.
    unique: dict[tuple[Site, str], Problem] = {}
    for problem in sorted(filter(is_on, problems), key=_order):
        unique.setdefault((problem.place, problem.finding.kind), problem)
    return list(unique.values())


def _order(problem: Problem) -> tuple[Path, int, str, str]:
    return problem.path, problem.place.line, problem.finding.severity, problem.finding.message
