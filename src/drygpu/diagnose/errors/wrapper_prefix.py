"""A checkpoint's keys and the model's differ by a wrapper's prefix: one side was wrapped and the other was not."""

from __future__ import annotations

import re
from collections.abc import Sequence

from drygpu.diagnose.errors.wrapper_attribute import incomplete_unwrap
from drygpu.diagnose.failure import Failure, located
from drygpu.diagnose.source.flow import Flow
from drygpu.findings import Finding
from drygpu.protocol import observations as seen
from drygpu.protocol.records import Record

_PREFIX = re.compile(r"(?:^|(?<=\.))(module|_orig_mod)\.")


def keys(message: str, which: str) -> list[str]:
    listed = re.search(rf"{which} key\(s\) in state_dict: (.*)", message)
    return re.findall(r'"([^"]+)"', listed[1]) if listed else []


def prefixed(longer: Sequence[str], shorter: Sequence[str]) -> str | None:
    """A key of `longer` that is one of `shorter` but for a wrapper's prefix."""
    bare = {_PREFIX.sub("", key): len(key) for key in shorter}
    return next((key for key in longer if len(key) > bare.get(_PREFIX.sub("", key), len(key))), None)


def prefix_of(key: str) -> str:
    return _PREFIX.findall(key)[0] + "."


def saver(records: Sequence[Record[seen.WrappedState]], unexpected: Sequence[str]) -> Record[seen.WrappedState] | None:
    """The last line that took a state dict with these keys through a wrapper."""
    return next((each for each in reversed(records) if each.event.first_key in unexpected), None)


def explain(failure: Failure) -> Finding | None:
    if not failure.headline.startswith("Error(s) in loading state_dict"):
        return None
    missing, unexpected = keys(failure.message, "Missing"), keys(failure.message, "Unexpected")
    if key := prefixed(missing, unexpected):
        message = (
            f"The model is wrapped, so it wants keys such as `{key}`, "
            f"and the checkpoint has them without `{prefix_of(key)}`."
        )
        fix = "Load the checkpoint before wrapping the model, or into the model inside the wrapper."
        return failure.finding("wrapper-prefix", message, failure.crash, fix)
    if not (key := prefixed(unexpected, missing)):
        return None
    message = (
        f"The checkpoint's keys, such as `{key}`, have a wrapper's `{prefix_of(key)}` prefix that this model's lack."
    )
    strip = f'`torch.nn.modules.utils.consume_prefix_in_state_dict_if_present(state, "{prefix_of(key)}")`'
    saved = saver(failure.records_of(seen.WrappedState), unexpected)
    if saved is None:
        return failure.finding("wrapper-prefix", message, failure.crash, f"Strip the prefix before loading: {strip}.")
    statement = failure.sources.statement(saved.event.site)
    if statement and (finding := incomplete_unwrap(Flow(failure), statement, saved.event.wrapper, message)):
        return finding
    fix = f"Save `model.{prefix_of(key)}state_dict()` instead. To read old checkpoints, use {strip}."
    return failure.finding(
        "wrapper-prefix",
        f"{message} They are taken from the {saved.event.wrapper} itself.",
        located(saved.event.site),
        fix,
    )
