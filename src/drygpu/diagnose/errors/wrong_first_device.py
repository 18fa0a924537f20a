"""DataParallel wants the whole model on the first of its devices."""

from __future__ import annotations

import re

from drygpu.diagnose import misplaced
from drygpu.diagnose.failure import Failure
from drygpu.diagnose.misplaced import family, tree
from drygpu.diagnose.reporting import located
from drygpu.findings import Finding

_WORDS = re.compile(r"must have its parameters and buffers on device (\S+) .* on device: (\S+)")


def explain(failure: Failure) -> Finding | None:
    if not (match := _WORDS.search(failure.headline)):
        return None
    wanted, found = match.groups()
    wrapper = failure.instance("DataParallel")
    frame = failure.library_frame("data_parallel.py")
    tensor = frame and frame.locals.get("t")
    wrapped = family.construction(wrapper, failure) if wrapper else None
    verdict = misplaced.explain(failure, tensor, wanted) if tensor else None
    if verdict and (found == "cpu" or verdict.kind != "hardcoded-device"):
        return misplaced.finding(
            failure, verdict, f"`{verdict.subject}` is on {found}, but DataParallel needs the whole model on {wanted}."
        )
    message = f"The model is on {found}, but DataParallel needs it on the first of its `device_ids`, which is {wanted}."
    fix = f"Move the model to {wanted}" + (
        "." if found == "cpu" else f", or put {found.partition(':')[2]} first in `device_ids`."
    )
    made = located(wrapper.made, "the model is wrapped here") if wrapper and wrapped else None
    cause, detail = verdict.cause if verdict else None, tree.draw(wrapper) if wrapper else None
    return failure.finding("wrong-first-device", message, cause, fix, [made], detail)
