"""Says how two runs' gradients differ on the same samples, and looks for the line that makes them."""

from __future__ import annotations

import ast
import collections
import functools
import re
from collections.abc import Callable
from dataclasses import dataclass

from drygpu.diagnose.compare import code, numbers
from drygpu.diagnose.compare.pairs import Field, Pair, View
from drygpu.diagnose.compare.verdict import Cause
from drygpu.diagnose.source import syntax
from drygpu.diagnose.source.between import between
from drygpu.diagnose.source.flow import Flow, overwritten
from drygpu.protocol.site import Site
from drygpu.protocol.training import Happening

_TOTALS = {"sum", "mean", "norm", "count_nonzero"}
_STATISTICS = {"std", "var", "std_mean", "var_mean", "median", "cov", "quantile", "corrcoef", "cdist", "pdist"}
_REDUCTION_SETTINGS = ("set_gradient_divide_factor", "set_reduce_scatter_divide_factor", "register_comm_hook")
_NOTICEABLE = 0.03  # of the whole gradient; a smaller part is judged more leniently, as `Pair.gradient_gaps` does
_OFFSET = re.compile("rank|offset|start")
_UNKNOWN = "Look for what depends on the number of ranks, or on several samples at once, on the way to the gradients."


@dataclass
class Evidence:
    """`ours` is the run under suspicion. Under --vs, that is each in turn."""

    flow: Flow
    pair: Pair
    ours: View
    theirs: View
    allowed: float

    def differing(self, what: Field) -> list[str] | None:
        """The parameters whose gradients differ at that stage. None if a run has not recorded it."""
        if not (self.ours.wholes(what) and self.theirs.wholes(what)):
            return None
        gaps = self.pair.gradient_gaps(self.ours.values(what), self.theirs.values(what))
        spreads = self.pair.spreads(what)
        return [name for name, gap in gaps.items() if max(gap, spreads.get(name, 0.0)) > self.allowed]

    @functools.cached_property
    def stage(self) -> Field:
        """The gradients before clipping if they differ already, since clipping blurs how."""
        return "unclipped" if self.differing("unclipped") else "gradients"

    @functools.cached_property
    def names(self) -> list[str]:
        return self.differing(self.stage) or []

    @property
    def is_all(self) -> bool:
        """A gradient that is too small to be judged does not count as an exception."""
        values = self.theirs.values(self.stage)
        least = _NOTICEABLE * numbers.length(*values.values())
        noticeable = {name for name, value in values.items() if numbers.length(value) > least}
        return noticeable <= set(self.names) and 2 * len(self.names) > len(values)

    @property
    def splits_samples(self) -> bool:
        """Whether each rank has a part of every sample, as in sequence parallelism."""
        ours, theirs = (
            {row for step in view.moment.steps.values() for row in step.samples.rows}
            for view in (self.ours, self.theirs)
        )
        return len(ours) > len(theirs) and ours.isdisjoint(theirs)

    @functools.cached_property
    def unshared(self) -> list[str]:
        wholes = self.ours.wholes(self.stage)
        return [name for name in self.names if name in wholes and wholes[name].spread]

    @functools.cached_property
    def ratio(self) -> float | None:
        ours, theirs = self.ours.values(self.stage), self.theirs.values(self.stage)
        return None if self.unshared else numbers.factor(ours, theirs, self.names, self.allowed)

    def has_ratio(self, *wanted: float) -> bool:
        return any(self.ratio and numbers.is_near(self.ratio, each, self.allowed) for each in wanted)

    def would_agree(self, what: Field, *, average: bool) -> bool:
        """Whether an all-reduce of our ranks' gradients would give the baseline's."""
        wholes = self.ours.wholes(what)
        ours = {name: each.summed(average=average) if each.spread else each.value for name, each in wholes.items()}
        return max(self.pair.gradient_gaps(ours, self.theirs.values(what)).values(), default=1.0) <= self.allowed

    @functools.cached_property
    def has_same_loss(self) -> bool:
        """Whether the forward pass seems right: the ranks' losses, summed or averaged, are the baseline's."""
        steps = (view.moment.steps.values() for view in (self.ours, self.theirs))
        ours, theirs = ([step.loss for step in each if step.loss] for each in steps)
        ranks = max(len(ours), 1) / max(len(theirs), 1)
        return any(numbers.is_near(sum(ours), sum(theirs) * ranks**power, self.allowed) for power in (-1, 0, 1, 2))

    @functools.cached_property
    def loss(self) -> list[ast.AST]:
        backwards = {step.backward.innermost: step.backward for step in self.ours.moment.steps.values()}
        return [node for site in backwards.values() for node in code.behind_loss(self.flow, site)]

    @functools.cached_property
    def before_step(self) -> list[ast.AST]:
        """The code between the last backward pass and the optimizer's step."""
        step = self.ours.moment.step
        if step.backward.innermost == step.site.innermost:
            return []
        return list(between(self.flow, step.backward, step.site))

    @property
    def gathers(self) -> bool:
        """Whether the loss is made from all ranks' samples. `Tensor.gather` is no collective."""
        names = (syntax.word(each).lower() for each in self.loss)
        return any("gather" in name and name != "gather" for name in names)

    @property
    def has_one_batch(self) -> bool:
        """Whether all of our ranks have the same samples."""
        return len({tuple(step.samples.histogram) for step in self.ours.moment.steps.values()}) == 1

    def lines(self, what: Happening) -> list[Site]:
        return [clue.line for clue in self.ours.moment.clues(what) if clue.line]


def how(evidence: Evidence) -> str:
    ours, theirs, names = evidence.ours, evidence.theirs, evidence.names
    is_clipped = evidence.differing("unclipped") == []
    noun, values = "clipped gradient" if is_clipped else "gradient", theirs.values(evidence.stage)
    is_all = evidence.is_all
    subject = (
        f"every {noun}" if is_all else f"the {noun} of {'only ' * (len(names) < len(values))}{numbers.listed(names)}"
    )
    if evidence.unshared:
        return f"{subject} differs between the ranks {ours.where}."
    if evidence.ratio is not None:
        return f"{subject} {ours.where} is {numbers.times(evidence.ratio, evidence.allowed)} that {theirs.where}."
    size = numbers.overall(
        *({name: view.values(evidence.stage).get(name, numbers.ZERO) for name in names} for view in (ours, theirs))
    )
    return f"{subject} {ours.where} differs from that {theirs.where}, by {size:.2g} of its size."


def cause(evidence: Evidence) -> Cause | None:
    return next(filter(None, (rule(evidence) for rule in (*_RULES, *_SOURCE_RULES))), None)


def is_measured(evidence: Evidence) -> bool:
    """Whether the run itself shows a cause, and not only its source."""
    return any(rule(evidence) for rule in _RULES)


def unknown(evidence: Evidence) -> Cause:
    """The layer nearest to the loss whose gradient differs, when later ones agree, and the backward pass."""
    related = []
    if len(evidence.names) < len(evidence.theirs.values(evidence.stage)) and evidence.names:
        made = next((each.made for each in evidence.pair.pairing.described.get(evidence.names[-1], ())), None)
        related += [made.location(f"makes `{evidence.names[-1]}`")] if made else []
    if line := evidence.ours.moment.step.backward.innermost:
        related.append(line.location("the backward pass"))
    return Cause(
        "The loss agrees." if evidence.has_same_loss else "The loss differs too.", None, _UNKNOWN, tuple(related)
    )


def _clipping(evidence: Evidence) -> Cause | None:
    line = evidence.ours.moment.step.clipped
    if evidence.differing("unclipped") == []:
        wholes = evidence.ours.wholes("unclipped")
        if any(whole.is_sharded for whole in wholes.values()):
            why = "Each rank clips by the norm of its own shard, and not by that of the whole gradient."
            return Cause.among(
                [line], why, "Sum the squared norms over the ranks. With FSDP 1, call `model.clip_grad_norm_`."
            )
        if len(evidence.ours.moment.steps) > 1 and len(evidence.ours.moment.step.unclipped) < len(wholes):
            why = "Each rank clips by the norm of its own part of the model."
            return Cause.among([line], why, "Sum the squared norms over the stages, and clip by that total.")
        return _after_backward(evidence) or Cause.among(
            [line], "They agree until they are clipped.", "Clip once in each step, by the same limit in both runs."
        )
    if not line:
        return None
    is_local = evidence.stage == "unclipped" and evidence.unshared
    is_reduced_later = not any(whole.spread for whole in evidence.ours.wholes("gradients").values())
    if (is_local and is_reduced_later) or evidence.lines("clipped early"):
        why = "The gradients are clipped before they are complete."
        return Cause.among(
            [line], why, "Clip once, after the last backward pass and after the ranks have combined them."
        )
    return None


def _after_backward(evidence: Evidence) -> Cause | None:
    """The gradients were right, or lacked only their all-reduce, when the backward pass ended."""
    if evidence.differing("after_backward") is None:
        return None
    is_right = not evidence.differing("after_backward")
    if not (is_right or any(evidence.would_agree("after_backward", average=each) for each in (True, False))):
        return None
    reductions = [clue.line for clue in evidence.ours.moment.clues("reduction") if not clue.value and clue.line]
    reductions = [
        line for line in reductions if "grad" in syntax.text(evidence.flow.sources.at(line) or ast.Pass(), 200)
    ]
    edits = [
        each
        for each in evidence.before_step
        if not syntax.called(each).startswith("clip_grad")
        and any(syntax.word(source) == "grad" for source in evidence.flow.upstream(overwritten(each)))
    ]
    ranks = len(evidence.ours.moment.steps)
    if evidence.has_ratio(ranks) and reductions:
        why = "They are summed over the ranks" + (" a second time." if is_right else ", and not averaged.")
        fix = "Remove the second reduction." if is_right else "Divide by the number of ranks, or use `ReduceOp.AVG`."
        return Cause.among(reductions, why, fix)
    if evidence.unshared and not is_right:
        return None
    candidates = code.scalings_by_world(evidence.before_step) if evidence.ratio else []
    why = "They are right when the backward pass ends, and are changed before the step."
    fix = "Combine the ranks' gradients exactly once, and take any norm over the whole gradient."
    return Cause.among(candidates or edits or reductions, why, fix)


def _pipeline(evidence: Evidence) -> Cause | None:
    calls = next(filter(None, evidence.ours.moment.clues_by_rank("pipeline").values()), [])
    if not calls:
        return None
    divisor, microbatches = calls[0].value
    if divisor > 1 and len(calls) > 1:
        why = f"Each of the schedule's {len(calls)} steps divides by {divisor} all that `.grad` has accumulated so far."
        return Cause.among(
            [calls[0].line], why, "Pass `scale_grads=False`, and divide the loss by the number of microbatches."
        )
    if evidence.has_ratio(microbatches, 1 / microbatches):
        why = f"The gradients of the {microbatches} microbatches are averaged {'twice' if divisor > 1 else 'nowhere'}."
        return Cause.among([calls[0].line], why, "Use `scale_grads=True` for a mean loss, and False for a summed one.")
    return None


def _taken_as_replicated(evidence: Evidence) -> Cause | None:
    sketches = collections.defaultdict(list)
    for clues in evidence.ours.moment.clues_by_rank("replicated").values():
        for line in {clue.line for clue in clues}:
            sketches[line].append(numbers.total(clue.value for clue in clues if clue.line == line))
    lines = [
        line
        for line, copies in sketches.items()
        if any(numbers.distance(copies[0], each) > evidence.allowed * numbers.length(each) for each in copies)
    ]
    why = "DTensor takes this tensor's gradient to be equal on all ranks and does not sum it, but it differs."
    return Cause.among(lines, why, "Pass `grad_placements=[Partial()]`.")


def _cut(evidence: Evidence) -> Cause | None:
    lines = [line for line in evidence.lines("cut") if code.feeds(evidence.flow, line, evidence.loss)]
    why = "This collective has no backward pass, so the gradient from the other ranks' share of the loss is missing."
    return Cause.among(lines, why, "Use the same collective from `torch.distributed.nn.functional`.")


def _custom_function(evidence: Evidence) -> Cause | None:
    if not evidence.has_same_loss:
        return None
    statements = filter(None, map(evidence.flow.sources.at, evidence.lines("function")))
    classes = list(dict.fromkeys(filter(None, map(syntax.class_of, statements))))
    backwards = [each for cls in classes for each in cls.body if getattr(each, "name", "") == "backward"]
    reducing = [line for clue in evidence.ours.moment.clues("reduction") if clue.value and (line := clue.line)]
    inside = [line for line in reducing if (at := evidence.flow.sources.at(line)) and syntax.scope_of(at) in backwards]
    returns = [each for method in backwards for each in syntax.within(method) if isinstance(each, ast.Return)]
    why = "The `backward` of this Function does not undo the collective in its `forward`."
    fix = "Sum the ranks' gradients wherever each holds only a share, as `torch.distributed.nn.functional` does."
    return Cause.among(inside or returns, why, fix)


def _combined_wrongly(evidence: Evidence) -> Cause | None:
    """Where every rank has the same samples, the model is what they share, and its collectives put it together."""
    if evidence.has_same_loss or not evidence.has_one_batch:
        return None
    why = "The loss differs already, and this is where the ranks' parts of the forward pass are put together."
    fix = "Sum over the ranks only what each holds a share of, and add a bias or a residual afterwards, once."
    return Cause.among([clue.value for clue in evidence.ours.moment.clues("function")], why, fix)


def _missing_offset(evidence: Evidence) -> Cause | None:
    if evidence.has_same_loss or not (evidence.gathers or evidence.splits_samples):
        return None
    counting = [each for each in evidence.loss if syntax.called(each) in ("arange", "eye", "diagonal", "diag")]
    local = [each for each in counting if not _OFFSET.search(syntax.text(syntax.statement_of(each), 400))]
    why = "This counts from zero on every rank, while each rank's share begins at another place."
    return Cause.among(local, why, "Add the rank times the length of a share.")


def _never_combined(evidence: Evidence) -> Cause | None:
    names = evidence.unshared
    if not names or len(names) == len(evidence.ours.wholes(evidence.stage)):
        return None
    verb = "sums" if evidence.would_agree(evidence.stage, average=False) else "averages"
    why = f"Each rank computes its own share, and nothing {verb} the shares."
    made = [each.made for name in names for each in evidence.pair.pairing.described[name]]
    fix = "All-reduce these gradients before the step, or bring the parameters under DDP, FSDP or the parallel plan."
    return Cause.among(made, why, fix)


def _all_unshared(evidence: Evidence) -> Cause | None:
    """DDP's own warnings say more, if there are any."""
    if not evidence.unshared:
        return None
    switches = evidence.flow.sources.calls("no_sync", "set_requires_gradient_sync", "set_requires_all_reduce")
    why = "Nothing combines the ranks' gradients before the step."
    fix = "Call the model through DDP or FSDP, and let the last backward pass of each step synchronize."
    return Cause.among(switches or [evidence.ours.moment.step.backward.innermost], why, fix)


def _zeroed(evidence: Evidence) -> Cause | None:
    if evidence.theirs.moment.clues("zeroed"):
        return None
    why = "The gradients are zeroed between the backward passes of one step."
    return Cause.among(evidence.lines("zeroed"), why, "Zero them only after the optimizer's step.")


def _constant_factor(evidence: Evidence) -> Cause | None:
    if not evidence.ratio:
        return None
    ours, theirs = evidence.ours.moment, evidence.theirs.moment
    passes = ours.step.backwards / max(theirs.step.backwards, 1)
    ranks = len(ours.steps) / len(theirs.steps)
    is_scaled_by_world = passes == 1 / ranks and code.scalings_by_world(evidence.loss)
    if passes != 1 and evidence.has_ratio(passes) and not is_scaled_by_world:
        why = f"The gradients of {ours.step.backwards} backward passes are summed, and not averaged."
        return Cause.among([ours.step.backward.innermost], why, "Divide each loss by the number of passes in a step.")
    hooks: list[ast.AST | Site | None] = [clue.line for clue in ours.clues("reduction") if clue.value]
    hooks = hooks or [*evidence.flow.sources.calls(*_REDUCTION_SETTINGS)]
    if found := Cause.among(hooks, "This reduction scales them.", "Average the ranks' gradients exactly once."):
        return found
    if not evidence.is_all:
        return None
    scalings = code.scalings_by_world([*evidence.loss, *evidence.before_step])
    why = "DDP and FSDP average the gradients themselves, and the number of GPUs is applied here as well."
    if found := Cause.among(scalings, why, "Give each rank's loss the size that the whole batch's has on one GPU."):
        return found
    if passes > 1 and evidence.has_ratio(1 / passes):
        divisions = [
            each for each in evidence.loss if "acc" in syntax.text(code.scaling_by(each) or ast.Pass()).lower()
        ]
        return Cause.among(divisions, "The loss is divided by the number of passes twice.", "Divide it once.")
    sums = [each for each in evidence.loss if syntax.literal(syntax.keyword(each, "reduction")) == "sum"]
    sums = sums or [each for each in evidence.loss if syntax.called(each) == "sum"][:1]
    if evidence.ratio < 1:
        why = "Each rank sums its share of the loss, and the ranks' gradients are then averaged."
        return Cause.among(sums, why, "Multiply the loss by the number of ranks, or take its mean.")
    if len(ours.steps) == 1 and evidence.flow.sources.calls("DataParallel"):
        return Cause.among(sums, "The replicas' mean losses are summed.", "Take their mean.")
    reductions = [clue.line for clue in ours.clues("reduction")]
    return Cause.among(
        reductions, "They are summed over the ranks, and not averaged.", "Divide by the number of ranks."
    )


def _some_scaled(evidence: Evidence) -> Cause | None:
    """As when the experts of a mixture are divided among the ranks, and the rest of the model is under DDP."""
    ranks, wholes = len(evidence.ours.moment.steps), evidence.theirs.wholes(evidence.stage)
    if evidence.is_all or len(evidence.names) == len(wholes) or not evidence.has_ratio(ranks, 1 / ranks):
        return None
    scalings = code.scalings_by_world(evidence.before_step)
    made = [each.made for name in evidence.names for each in evidence.pair.pairing.described.get(name, ())]
    if evidence.has_ratio(ranks):
        why = "These are summed over the ranks' losses, while the others are averaged."
        return Cause.among(scalings or made, why, "Divide these gradients by the number of ranks.")
    why = "These are averaged over ranks that each hold a share, which should be summed."
    return Cause.among(scalings or made, why, "Sum these gradients over the ranks, or multiply them by their number.")


def _mean_of_means(evidence: Evidence) -> Cause | None:
    counts = collections.defaultdict(list)
    for clue in evidence.ours.moment.clues("mean loss"):
        counts[clue.line].append(clue.value)
    # Nearly equal counts cannot explain a difference beyond the allowance. A tenth of it leaves a wide margin.
    unequal = {line: each for line, each in counts.items() if max(each) > min(each) * (1 + evidence.allowed / 10)}
    shown = ", ".join(f"{count:g}" for each in list(unequal.values())[:1] for count in each[:8])
    why = f"This loss is a mean over each part of the batch, and the parts weigh alike though their counts are {shown}."
    fix = 'Take `reduction="sum"`, divide by the count of the whole batch, and multiply by the number of ranks.'
    return Cause.among(unequal, why, fix)


def _couples_samples(evidence: Evidence) -> Cause | None:
    """A loss that is not a sum of one term for each sample changes with the split of the batch."""
    if len(evidence.ours.moment.steps) > 1 and evidence.has_one_batch and not evidence.ours.moment.clues("pipeline"):
        return None  # every rank has the whole batch

    def is_reduction(node: ast.AST) -> bool:
        is_function = syntax.is_library(syntax.receiver(node))
        axis = syntax.keyword(node, "dim") or syntax.argument(node, int(is_function), "axis")
        first = next(iter(axis.elts), None) if isinstance(axis, ast.Tuple | ast.List) else axis
        return axis is None or syntax.literal(first) == 0

    def is_total(node: ast.AST | None) -> bool:
        near = evidence.flow.upstream(
            node, through=lambda each: syntax.called(each) in ("", "clamp", "clamp_min", "item", "float", "max")
        )
        return any(syntax.called(each) in _TOTALS and is_reduction(each) for each in near)

    reduced = [line for turn in evidence.ours.moment.turns.values() for line in turn.combined]

    def is_local(node: ast.AST | None) -> bool:
        near = list(evidence.flow.upstream(node, through=lambda each: not syntax.called(each)))
        return not any(code.feeds(evidence.flow, line, near) for line in reduced)

    divisors = {each: code.scaling_by(each) for each in evidence.loss if isinstance(getattr(each, "op", None), ast.Div)}
    ratios = [each for each, divisor in divisors.items() if is_total(divisor) and is_local(divisor)]
    calls = [each for each in syntax.calls_among(evidence.loss) if is_reduction(each)]
    statistics = [each for each in calls if syntax.called(each) in _STATISTICS]
    means = [each for each in calls if syntax.called(each) in ("mean", "max", "min")]
    masked = [each for each in means if isinstance(syntax.receiver(each), ast.Subscript)]
    inner = [each for each in means if syntax.arguments(each)] or means[1:]
    products = [each for each in evidence.loss if _multiplies_samples(each) and not evidence.gathers]
    why = "This is computed from several samples at once, and each part of the batch is taken by itself."
    fix = (
        "Compute it from the whole batch: all-reduce the sums and counts, or gather the samples, with their gradients."
    )
    found = ratios or statistics or masked or products or inner
    behind_nearest = set(code.behind(evidence.flow, code.line_of(found[0]))) if found else set()
    return Cause.among(found[:1] if behind_nearest.issuperset(found) else found, why, fix)


def _multiplies_samples(node: ast.AST) -> bool:
    """As in `queries @ keys.T`, which a contrastive loss takes its negatives from."""
    right = node.right if isinstance(node, ast.BinOp) and isinstance(node.op, ast.MatMult) else None
    return syntax.word(right) in ("T", "t") and "weight" not in syntax.text(node)


_RULES: list[Callable[[Evidence], Cause | None]] = [
    _clipping,
    _after_backward,
    _pipeline,
    _taken_as_replicated,
    _never_combined,
    _all_unshared,
    _zeroed,
    _cut,
    _custom_function,
    _constant_factor,
    _some_scaled,
    _mean_of_means,
]
# These rules only read the source, so they come after those that rest on a measurement.
_SOURCE_RULES: list[Callable[[Evidence], Cause | None]] = [_combined_wrongly, _missing_offset, _couples_samples]
