"""A random generator serves only tensors of its own device type."""

from __future__ import annotations

import re

from drygpu.diagnose.failure import Failure
from drygpu.diagnose.source import syntax
from drygpu.diagnose.source.flow import Flow
from drygpu.findings import Finding

_WORDS = re.compile(
    r"Expected a '(\w+)' device type for generator but found '(\w+)'"
    r"|Cannot generate a (\w+) tensor from a generator of type (\w+)"
)


def explain(failure: Failure) -> Finding | None:
    if not (match := _WORDS.search(failure.headline)):
        return None
    wanted, found = filter(None, match.groups())
    message = f"A {found} generator is asked for a {wanted} tensor."
    flow = Flow(failure)
    given = syntax.keyword(flow.crash, "generator") if flow.crash else None
    nodes = list(flow.upstream(*([given] if given else flow.running_nodes)))
    made = [node for node in nodes if syntax.called(node) == "Generator"]
    if not made and wanted == "cuda" and (default := failure.switched("default device")):
        message += " The default device is a GPU, while samplers and other library code bring CPU generators."
        fix = (
            "Drop the GPU default and move tensors explicitly, "
            'or pass `generator=torch.Generator("cuda")` to the loader.'
        )
        return failure.finding("generator-device", message, default, fix)
    made = made or [node for node in nodes if syntax.called(node) == "manual_seed"]
    cause, listed = syntax.sole(made, "a generator on the way is made here")
    fix = (
        "Make it on the tensor's device, `torch.Generator(device=...)`, or draw on its own device and move the result."
    )
    return failure.finding("generator-device", message, cause, fix, listed)
