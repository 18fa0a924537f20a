"""What a comparison can come to, and how its findings are put together."""

from __future__ import annotations

import ast
import dataclasses
from collections.abc import Iterable
from typing import Literal, NamedTuple

from drygpu.diagnose.source.syntax import sole
from drygpu.findings import Finding, Location, not_checked
from drygpu.protocol.site import Site

KIND = "training-differs"
# Another run may settle the matter: with one seed for all ranks, with other batches, or with nudged weights.
Retry = Literal["one seed", "in turn", "joined", "nudged"]


class Terms(NamedTuple):
    """What the user asked for."""

    is_versus: bool = False  # the baseline is a command of its own
    cuts_batches: bool = False
    cuts_steps: bool = False


class Cause(NamedTuple):
    """A reason for a difference. With several candidates `line` is None, and they are `related`."""

    why: str
    line: Location | None
    fix: str
    related: tuple[Location, ...] = ()

    @classmethod
    def among(cls, candidates: Iterable[ast.AST | Site | None], why: str, fix: str) -> Cause | None:
        places = [each if isinstance(each, ast.AST) else each.location() for each in candidates if each]
        line, related = sole(places, "may be the cause")
        return cls(why, line, fix, tuple(related)) if places else None

    @classmethod
    def at(cls, candidates: Iterable[ast.AST | Site | None], why: str, fix: str) -> Cause:
        """As `among`, for a reason that holds even if no line is known."""
        return cls.among(candidates, why, fix) or cls(why, None, fix)


class Problem(NamedTuple):
    """`finding` is reported unless `retry` asks for another run.

    `amount` is the dtype's rounding for "nudged", and the factor of the batch for "in turn" and "joined".
    """

    finding: Finding
    retry: Retry | None = None
    amount: float = 0.0


def differs(how: str, cause: Cause, ranks: Iterable[int] = ()) -> Finding:
    message = f"{how} {cause.why}".strip()
    return Finding(KIND, "error", message, cause.line, None, cause.related, cause.fix, tuple(ranks))


def unlike(reason: str, fix: str, line: Site | None = None) -> Finding:
    gap = not_checked(f"The runs cannot be compared: {reason}", fix)
    return dataclasses.replace(gap, related=(line.location(),) if line else ())
