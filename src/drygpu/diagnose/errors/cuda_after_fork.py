"""A process that was forked after CUDA started cannot use it."""

from __future__ import annotations

from drygpu.diagnose.failure import Failure, located
from drygpu.diagnose.source import syntax
from drygpu.findings import Finding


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
    chosen = [node for node in failure.sources.nodes("fork") if syntax.literal(node) == "fork"]
    starts = failure.sources.calls("Process", "Pool", "ProcessPoolExecutor", "fork", "start_processes")
    return failure.finding("cuda-after-fork", message, next(map(syntax.where, chosen + starts), None), fix)


def _in_loader(failure: Failure) -> Finding:
    message = "A loader's workers are forked after CUDA has started, so they cannot use a GPU, and the dataset does."
    fix = (
        "Keep the dataset on the CPU and move each batch in the training loop, "
        'or pass `multiprocessing_context="spawn"`.'
    )
    loaders = [value for value in failure.objects if value.is_a("DataLoader") and value.scalar("num_workers")]
    built = next((site for loader in loaders for site in loader.history.made), None)
    built = built or next(
        (
            [syntax.file_of(call), call.lineno]
            for call in failure.sources.calls("DataLoader")
            if syntax.keyword(call, "num_workers")
        ),
        None,
    )
    entry = max(position for position, frame in enumerate(failure.frames) if frame.file.endswith("_utils/worker.py"))
    in_worker = [frame.location() for frame in failure.frames[entry:] if frame.user]
    cause = in_worker[-1] if in_worker else located(built)
    return failure.finding(
        "cuda-after-fork", message, cause, fix, [located(built, "the loader with workers is made here")]
    )
