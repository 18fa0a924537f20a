"""A process that was forked after CUDA started cannot use it."""

from __future__ import annotations

from drygpu.diagnose.failure import Failure
from drygpu.diagnose.reporting import located
from drygpu.diagnose.source import syntax
from drygpu.diagnose.source.flow import Flow
from drygpu.findings import Finding

_FORKERS = ("Process", "Pool", "ProcessPoolExecutor", "start_processes", "fork")


def explain(failure: Failure) -> Finding | None:
    forked = "Cannot re-initialize CUDA in forked subprocess" in failure.headline
    if not forked and not ("initialization error" in failure.headline and failure.library_frame("_utils/worker.py")):
        return None
    if failure.library_frame("_utils/worker.py"):
        return _in_loader(failure)
    message = "This process was forked after its parent had started CUDA, so it cannot use a GPU."
    fix = (
        'Start it with `multiprocessing.get_context("spawn")`, '
        "or keep the parent away from CUDA (even `is_available()`) until then."
    )
    forked_at, started = failure.switched("fork"), failure.switched("cuda", "CUDA is first used here")
    # A pool or a process forks when it is first used, but its start method is chosen where it is made.
    starts = failure.sources.on_line(forked_at)
    nodes = Flow(failure).upstream(*starts, through=lambda node: syntax.called(node) not in _FORKERS)
    made = next((syntax.where(node) for node in nodes if syntax.called(node) in _FORKERS), None)
    return failure.finding("cuda-after-fork", message, made or forked_at, fix, [started])


def _in_loader(failure: Failure) -> Finding:
    message = "A loader's workers are forked after CUDA has started, so they cannot use a GPU, and the dataset does."
    fix = (
        "Keep the dataset on the CPU and move each batch in the training loop, "
        'or pass `multiprocessing_context="spawn"`.'
    )
    worker = failure.library_frame("_utils/worker.py", "_worker_loop")
    dataset = worker.locals.get("dataset") if worker else None
    loaders = [value for value in failure.objects if value.is_a("DataLoader") and value.scalar("num_workers")]
    built = next((each.made for each in loaders if each.members.get("dataset") is dataset), None)
    entry = max(position for position, frame in enumerate(failure.frames) if frame.file.endswith("_utils/worker.py"))
    in_worker = [frame.location() for frame in failure.frames[entry:] if frame.user]
    cause = in_worker[-1] if in_worker else located(built) or failure.switched("fork")
    return failure.finding(
        "cuda-after-fork", message, cause, fix, [located(built, "the loader with workers is made here")]
    )
