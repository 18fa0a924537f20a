"""Tells the user what was changed to make the runs alike."""

from __future__ import annotations

from drygpu.diagnose.compare.traces import Trace
from drygpu.protocol.training import Changed

_BATCH_NORM = (
    "BatchNorm takes its statistics from each GPU's own samples, so the runs differ by design. "
    "With SyncBatchNorm they would not. "
)
_BY_SAMPLE = "In both runs it normalised each sample by itself instead, and its running statistics were not compared."


def notes(ours: Trace, theirs: Trace) -> list[str]:
    changes = {each.what: each.numbers for each in reversed([*ours.remarks(Changed), *theirs.remarks(Changed)])}
    if not any(each.what == "batch norm" for each in ours.remarks(Changed)) and "synchronized batch norm" in changes:
        changes.pop("batch norm", None)
    sentences = {
        "dropout": "Dropout was switched off in both runs.",
        "noise": "Random numbers that a module draws in `forward` were constant in both runs.",
        "batch norm": _BATCH_NORM + _BY_SAMPLE,
        "synchronized batch norm": f"SyncBatchNorm was not checked. {_BY_SAMPLE}",
        "scaler": "The gradient scaler began at {} in both runs, so that neither skips its first steps.",
        "weights": f"The run {theirs.where} began from the random weights of the run {ours.where}.",
        "order": f"The run {theirs.where} took the samples in the order that they had {ours.where}.",
        "size": f"The batch {theirs.where} had {{}} samples and not {{}}, to equal that of all the GPUs together.",
    }
    return [sentence.format(*changes[what]) for what, sentence in sentences.items() if what in changes]  # type: ignore[index]
