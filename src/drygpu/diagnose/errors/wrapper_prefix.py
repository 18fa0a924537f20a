"""A checkpoint's keys and the model's differ by a wrapper's prefix: one side was wrapped and the other was not."""

from __future__ import annotations

import ast
import re
from collections.abc import Iterator, Sequence
from typing import Any

from drygpu.diagnose.errors import incomplete_unwrap
from drygpu.diagnose.failure import Failure
from drygpu.diagnose.reporting import located, warning
from drygpu.diagnose.source.flow import Flow
from drygpu.diagnose.source.syntax import Sources
from drygpu.findings import Finding
from drygpu.protocol import observations as seen
from drygpu.protocol.records import Record, of

_PREFIX = re.compile(r"(?:^|(?<=\.))(module|_orig_mod)\.")


def keys(message: str, which: str) -> list[str]:
    listed = re.search(rf"{which} key\(s\) in state_dict: (.*)", message)
    return re.findall(r'"([^"]+)"', listed[1]) if listed else []


def _prefixed(longer: Sequence[str], shorter: Sequence[str]) -> str | None:
    """A key of `longer` that is one of `shorter` but for a wrapper's prefix."""
    bare = {_PREFIX.sub("", key): len(key) for key in shorter}
    return next((key for key in longer if len(key) > bare.get(_PREFIX.sub("", key), len(key))), None)


def _prefix_of(key: str) -> str:
    return _PREFIX.findall(key)[0] + "."


def explain(failure: Failure) -> Finding | None:
    if not failure.headline.startswith("Error(s) in loading state_dict"):
        return None
    missing, unexpected = keys(failure.message, "Missing"), keys(failure.message, "Unexpected")
    if key := _prefixed(missing, unexpected):
        message = (
            f"The model is wrapped, so it wants keys such as `{key}`, "
            f"and the checkpoint has them without `{_prefix_of(key)}`."
        )
        fix = "Load the checkpoint before wrapping the model, or into the model inside the wrapper."
        return failure.finding("wrapper-prefix", message, failure.crash, fix)
    if not (key := _prefixed(unexpected, missing)):
        return None
    message = (
        f"The checkpoint's keys, such as `{key}`, have a wrapper's `{_prefix_of(key)}` prefix that this model's lack."
    )
    strip = f'`torch.nn.modules.utils.consume_prefix_in_state_dict_if_present(state, "{_prefix_of(key)}")`'
    taken = reversed(failure.records_of(seen.WrappedState))
    saved = next((each for each in taken if each.event.first_key in unexpected), None)
    if saved is None:
        return failure.finding("wrapper-prefix", message, failure.crash, f"Strip the prefix before loading: {strip}.")
    statement = failure.sources.statement(saved.event.site)
    if statement and (finding := incomplete_unwrap.explain(Flow(failure), statement, saved.event.wrapper, message)):
        return finding
    fix = f"Save `model.{_prefix_of(key)}state_dict()` instead. To read old checkpoints, use {strip}."
    message += f" They are taken from the {saved.event.wrapper} itself."
    return failure.finding("wrapper-prefix", message, located(saved.event.site), fix)


def check(records: Sequence[Record[Any]]) -> Iterator[Finding]:
    for record in of(seen.LenientLoad, records):
        missing, unexpected = record.event.missing, record.event.unexpected
        key = _prefixed(unexpected, missing) or _prefixed(missing, unexpected)
        # A program that keeps the result of the call looks at the keys itself, and may try again.
        if key and isinstance(Sources(record.event.sources).statement(record.event.site), ast.Expr):
            message = (
                f"The keys of the checkpoint and of {record.event.module} differ by a wrapper's "
                f"`{_prefix_of(key)}` prefix, so `strict=False` skips those weights."
            )
            fix = "Save and load the model inside the wrapper, or strip the prefix."
            yield warning("wrapper-prefix", message, located(record.event.site), fix, [record.rank])
