"""DDP waits for a gradient for every parameter, and complains at the next step if one never came."""

from __future__ import annotations

import re
from collections.abc import Iterator

from drygpu.diagnose import skipped_layer
from drygpu.diagnose.failure import Failure, Value
from drygpu.diagnose.reporting import located
from drygpu.diagnose.source.flow import Flow
from drygpu.findings import Finding
from drygpu.protocol import observations as seen
from drygpu.protocol.layers import unused_parts
from drygpu.protocol.site import Site


def explain(failure: Failure) -> Finding | None:
    if "Expected to have finished reduction in the prior iteration" not in failure.message:
        return None
    wrapper = failure.instance("DistributedDataParallel")
    model = wrapper.members.get("module") if wrapper else None
    wraps = [each.event for each in failure.records_of(seen.DdpBuilt) if each.pid == failure.pid]
    wrap = next((each for each in reversed(wraps) if wrapper and each.site == wrapper.made), None)
    listed = re.search(r"did not receive grad for rank \d+: ([\d ]+)", failure.message)
    indices = [int(index) for index in listed[1].split()] if listed else []
    names = [wrap.parameters[index] for index in indices if wrap and index < len(wrap.parameters)]
    shown = ", ".join(names[:3]) + (f" and {len(names) - 3} more" if len(names) > 3 else "")
    message = f"{shown or 'Some parameters'} got no gradient in the last step, so DDP never finished reducing it."
    fix = "Use every parameter in the loss, or freeze those that are not"
    fix += (
        "." if wrapper and wrapper.scalar("find_unused_parameters") else ", or pass find_unused_parameters=True to DDP."
    )
    parts = unused_parts(names, set(wrap.parameters if wrap else ()) - set(names))
    skip = skipped_layer.explain(Flow(failure), list(_path(model, parts[names[0]])) if names else [])
    wrapped = located(wrapper.made if wrapper else None, "DDP wraps the model here")
    cause = skip.cause or (None if skip.related else wrapped)
    return failure.finding("unused-parameter", f"{message} {skip.why}".strip(), cause, fix, [*skip.related, wrapped])


def _path(module: Value | None, name: str) -> Iterator[tuple[str, Site]]:
    for attribute in name.split("."):
        if module and (entry := module.history.assigned.get(attribute)) and entry.site:
            yield attribute, entry.site
        module = module.members.get(attribute) if module else None
