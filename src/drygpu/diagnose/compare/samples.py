"""Whether two runs trained on the same samples, and what it means if they did not."""

from __future__ import annotations

import collections
import math
import operator
from collections.abc import Iterable, Iterator, Sequence

from drygpu.diagnose.compare import code
from drygpu.diagnose.compare.pairs import Pair, View
from drygpu.diagnose.compare.traces import Trace
from drygpu.diagnose.compare.verdict import Cause, Problem, Terms, differs, unlike
from drygpu.diagnose.reporting import sentence
from drygpu.diagnose.source import syntax
from drygpu.diagnose.source.flow import Flow
from drygpu.findings import Finding
from drygpu.protocol.site import Site
from drygpu.protocol.training import Changed, Coverage, Dealing

_SHARD_ONCE = "Give each rank its own share of one common order, with one DistributedSampler and one seed."
_MAKE_ALIKE = (
    "Load the samples with a DataLoader, or make one batch from a common seed and give each rank its share of it."
)


def are_alike(ours: Iterable[Sequence[int]], theirs: Iterable[Sequence[int]]) -> bool:
    """From each rank's histogram. Ranks with equal ones may be one model's shards, which count once."""
    mine, wanted = (_totals([tuple(each) for each in side if each]) for side in (ours, theirs))
    return not (mine and wanted) or any(_is_close(one, other) for one in mine for other in wanted)


def _totals(histograms: list[tuple[int, ...]]) -> list[list[int]]:
    return [list(map(sum, zip(*some, strict=True))) for some in (histograms, set(histograms)) if some]


def _is_close(one: Sequence[int], other: Sequence[int]) -> bool:
    """Whether two histograms are of the same samples.

    The bin that differs most is left out, since padding goes there. Rounding moves a few values to the next bin, so
    the rest may differ by a quarter of the square root of the count. Other samples differ by more than that by chance.
    """
    apart = sorted(map(abs, map(operator.sub, one, other)))
    return sum(apart[:-1]) <= math.sqrt(sum(other)) / 4


def explain(pair: Pair, terms: Terms, flow: Flow) -> Problem | None:
    """None if the samples are the same, as far as is known."""
    ours, theirs = pair.ours, pair.theirs
    if are_alike(*([step.samples.histogram for step in view.moment.steps.values()] for view in (ours, theirs))):
        return None
    mine, other = _rows(ours), _rows(theirs)
    samples = next(step.samples for step in ours.moment.steps.values() if step.samples.histogram)
    counts = f"{len(mine)} distinct samples {ours.where} and {len(other)} {theirs.where}"
    dealt, own = _count(ours), _count(theirs)
    is_enlarged = any(each.what == "size" for each in theirs.side.trace.remarks(Changed))
    if mine == other or mine < other or (terms.is_versus and _is_fair(pair, terms, is_nested=other < mine)):
        how = f"At step {pair.number} the samples differ: the model sees {counts}, with {len(mine & other)} in common."
        found = differs(how, _cause(pair, flow, samples.dealer, samples.line))
        if is_enlarged and pair.is_first and own > dealt:  # the program makes up for fewer GPUs by accumulating
            return Problem(found, "in turn", len(ours.moment.steps))
        return Problem(found)
    reason = f"at step {pair.number} they train on different samples ({counts}, with {len(mine & other)} in common)."
    gap = unlike(reason, _MAKE_ALIKE, samples.dealer or samples.line)
    if is_enlarged and pair.is_first and own > dealt:
        return Problem(gap, "in turn", len(ours.moment.steps))
    if samples.dealer and pair.is_first and not is_enlarged and dealt > own and dealt % own == 0:
        return Problem(gap, "joined", dealt // own)
    return Problem(gap, None if ours.side.is_seeded or len(ours.moment.steps) == 1 else "one seed")


def _is_fair(pair: Pair, terms: Terms, *, is_nested: bool) -> bool:
    """Whether two commands had every chance to see the same samples."""
    is_same_size = len(pair.ours.moment.steps) == len(pair.theirs.moment.steps)
    return is_same_size and not terms.cuts_batches and (is_nested or pair.number > 1 or pair.theirs.moment.number > 1)


def _rows(view: View) -> set[int]:
    return {row for step in view.moment.steps.values() for row in step.samples.rows}


def _count(view: View) -> int:
    return sum(map(len, {tuple(step.samples.rows) for step in view.moment.steps.values()}))


def _cause(pair: Pair, flow: Flow, dealer: Site | None, entrance: Site | None) -> Cause:
    if pair.loads():
        why = "The resumed run does not go on where the data had stopped."
        return Cause.at([dealer], why, "Save and restore the loader's position.")
    shares = [
        each
        for each in code.behind(flow, entrance)
        if "rank" in syntax.word(each).lower() and not _chooses_a_device(syntax.text(syntax.statement_of(each), 400))
    ]
    uses = [each for each in shares if not syntax.called(each)]
    related = (entrance.location("the model gets them here"),) if entrance else ()
    return Cause.among([dealer] if dealer else uses[:1], "", _SHARD_ONCE) or Cause("", None, _SHARD_ONCE, related)


def _chooses_a_device(statement: str) -> bool:
    return statement.startswith(("device", "model")) or "DDP" in statement


def of_epochs(ours: Trace, theirs: Trace, flow: Flow) -> Iterator[Finding]:
    """The baseline takes our batches, so what is wrong with a whole epoch of them does not show in a step."""
    dealings = collections.defaultdict(list)
    for dealing in ours.remarks(Dealing):
        dealings[dealing.dataset].append(dealing)
    for listed in dealings.values():
        statement = flow.sources.at(listed[0].split)
        is_random = any(syntax.called(each) == "random_split" for each in syntax.header(statement))
        if is_random and len({each.subset for each in listed}) > 1:
            how = f"The ranks split the data set differently {ours.where}, so some train on what others hold out."
            fix = "Pass `generator=torch.Generator().manual_seed(0)`, with the same seed on every rank."
            yield differs(how, Cause.at([listed[0].split], "", fix))
            return
    for epoch in theirs.remarks(Coverage):
        missing, repeated = epoch.own_distinct - epoch.distinct, epoch.dealt - epoch.distinct
        # A sampler may fill or drop the last batch, and one that draws with replacement covers nothing in full.
        if epoch.own_dealt == epoch.own_distinct and (
            max(missing, repeated) >= epoch.batch or min(missing, repeated) > 0
        ):
            how = (
                f"An epoch {ours.where} has {epoch.dealt} samples, of which {epoch.distinct} are distinct. "
                f"{sentence(theirs.where)} it has {epoch.own_dealt}, all distinct."
            )
            why = (
                "The ranks' shares overlap." if repeated > 0 else "The data is divided among the ranks more than once."
            )
            lines = [each.dealer for each in dealings[epoch.dataset]]
            yield differs(how, Cause.at(lines, why, _SHARD_ONCE))
            return
