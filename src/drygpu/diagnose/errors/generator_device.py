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
    makers = ("Generator", "manual_seed")
    given = syntax.keyword(flow.crash, "generator") if flow.crash else None
    made = next((node for node in flow.upstream(given) if syntax.called(node) == "Generator"), None)
    defaults = failure.sources.calls("set_default_device", "set_default_tensor_type")
    if made is None and defaults and wanted == "cuda":
        message += " The default device is a GPU, while samplers and other library code bring CPU generators."
        fix = (
            "Drop the GPU default and move tensors explicitly, "
            'or pass `generator=torch.Generator("cuda")` to the loader.'
        )
        return failure.finding("generator-device", message, syntax.where(defaults[0]), fix)
    if made is None:
        made = next((node for node in flow.upstream(given) if syntax.called(node) in makers), None)
    if made is None and len(every := failure.sources.calls("Generator")) == 1:
        made = every[0]
    fix = (
        "Make it on the tensor's device, `torch.Generator(device=...)`, or draw on its own device and move the result."
    )
    return failure.finding("generator-device", message, syntax.where(made) if made else None, fix)
