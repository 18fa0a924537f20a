"""Follow a misplaced value back through the source to the line that chose its device, or failed to."""

from __future__ import annotations

import ast
import dataclasses
from collections.abc import Iterable

from drygpu.diagnose.failure import Value
from drygpu.diagnose.misplaced import advice, family, missed, placed, registered, spellings, unregistered_tensor
from drygpu.diagnose.misplaced.verdict import DOUBTFUL, NEUTRAL, OMISSION, Verdict
from drygpu.diagnose.reporting import located
from drygpu.diagnose.source import bindings, syntax
from drygpu.diagnose.source.bindings import Binding
from drygpu.diagnose.source.flow import Flow, operands

_MAX_NODES = 400  # bounds the time spent; a cause that is further away than this is a guess


class Trace:
    """A search for the reason that something is on `device`. Branches whose values are elsewhere are dropped.

    With `nearby`, a computed tensor is itself the cause unless something is plainly wrong with its inputs. In a model
    that is split over GPUs those are where they should be, and what is missing is a move of the result.
    """

    def __init__(self, flow: Flow, device: str, nearby: bool = False):
        self.flow = flow
        self.device = device
        self.nearby = nearby
        self._stray: Value | None = None
        self._seen: set[object] = set()
        self._scopes: list[ast.AST] = []

    def explain(self, tensor: Value) -> Verdict | None:
        """Why an operand of the failed call is where it is."""
        self._stray = tensor
        if verdict := self._from_snapshot(tensor):
            return verdict
        for call in self.flow.running_nodes:
            for operand in operands(call):
                for node in ast.walk(operand):
                    value = self.flow.value(node)
                    held = value and any(each.same_memory(tensor) for each in value.tensors())
                    if held and getattr(node, "id", "") != "self" and (verdict := self._back(node, tensor)):
                        return verdict
        verdict = self._from_origin(tensor) or self.unseen()
        return verdict or (placed.borrowed(self.flow) if tensor.origin is None and self.device == "cpu" else None)

    def unseen(self) -> Verdict | None:
        """For an operand that the snapshot does not have: start from what the failed call was given."""
        return self._first(self.flow.crash_operands)

    def _from_snapshot(self, tensor: Value) -> Verdict | None:
        """What the snapshot alone shows: the tensor belongs to a module, or a running function tried to move it."""
        if weight := family.as_weight(self.flow.failure, tensor):
            return registered.explain(self.flow, weight)
        same = family.aliases(self.flow.failure, tensor)
        kept = next(filter(None, (unregistered_tensor.explain(self.flow, alias) for alias in same)), None)
        return missed.of_tensor(self.flow, tensor) or (kept and self._unless_discarded(kept))

    def _unless_discarded(self, verdict: Verdict) -> Verdict:
        """`self.mask.to(device)` on a line of its own is the nearer cause than `self.mask` being no buffer."""
        for node in ast.walk(self.flow.crash) if self.flow.crash else ():
            if isinstance(node, ast.Attribute) and syntax.text(node) == verdict.subject:
                found = missed.of_name(self.flow, node, self.device)
                return dataclasses.replace(found, subject=verdict.subject) if found else verdict
        return verdict

    def _from_origin(self, tensor: Value) -> Verdict | None:
        if tensor.origin is None or tensor in self._seen:
            return None
        self._seen.add(tensor)
        node = self.flow.sources.at(tensor.origin)
        if node is not None and (verdict := missed.after(self.flow, node, self.device)):
            return verdict
        if node is not None and tensor.on_gpu and (verdict := placed.unpickled(self.flow, node)):
            return verdict
        if node is not None and (verdict := self._expression(node)):
            direct = verdict.cause == syntax.where(node) or spellings.is_move(node, self.flow)
            if direct or not self.nearby or verdict.weight >= OMISSION:
                return verdict
        if tensor.on_gpu:
            why = "It is computed there, and nothing moves it on."
            fix = "Move it with `.to(other.device)` where the two meet."
            return Verdict("input-not-moved", located(tensor.origin), why, fix, NEUTRAL)
        if node is not None and self._takes_after_an_argument(node):
            why = "It has the device of what a helper was given, and the run does not show where that was chosen."
            fix = f"Move it with `.to({advice.DEVICE})` where the two meet."
            made = located(tensor.origin, "the helper computes it here")
            return Verdict("device-mismatch", None, why, fix, DOUBTFUL, related=(made,))
        why, fix = "It is made there and never moved.", f"Move it with `.to({advice.DEVICE})`."
        return Verdict("input-not-moved", located(tensor.origin), why, fix, DOUBTFUL)

    def _takes_after_an_argument(self, made: ast.AST) -> bool:
        """Whether a shared helper only computed the tensor from its arguments, as in `value.clone()`."""
        scope, holder = syntax.scope_of(made), syntax.receiver(made)
        if self.flow.running(scope) or spellings.is_factory(made) or spellings.is_move(made, self.flow):
            return False
        if not self._is_shared(scope):
            return False
        if isinstance(made, ast.Call) and holder is None and not syntax.imported(made.func).startswith("torch."):
            return False  # a transform or a tokenizer makes a tensor of something else
        given = [holder] if holder and not syntax.is_library(holder) else operands(made)
        nodes = self.flow.upstream(*given, through=lambda node: syntax.scope_of(node) is scope)
        names = {node.id for node in nodes if isinstance(node, ast.Name) and syntax.scope_of(node) is scope}
        return "self" not in names and any(bindings.parameter(scope, name) for name in names)

    def _is_shared(self, function: ast.AST) -> bool:
        """False if a single chain of calls leads to it from code that is running."""
        flow, seen = Flow(self.flow.failure), set()  # a new walk, which has entered no function by a call
        while not (isinstance(function, ast.Module) or flow.running(function)):
            calls = flow.callers(function)
            if len(calls) != 1 or function in seen:
                return True
            seen.add(function)
            function = syntax.scope_of(calls[0])
        return False

    def _first(self, nodes: Iterable[ast.AST], known: Value | None = None) -> Verdict | None:
        return next(filter(None, (self._follow(node, known) for node in nodes)), None)

    def _follow(self, node: ast.AST, known: Value | None = None) -> Verdict | None:
        """`known` is the tensor itself, for as long as the way back only passes it along."""
        value = self.flow.value(node)
        if value is not None and (value.sort in ("scalar", "module", "callable") or getattr(node, "id", "") == "self"):
            return None
        if value is not None and value.is_tensor:
            if value.device != self.device or (known is None and not value.shape and not value.on_gpu):
                return None
            return self._from_snapshot(value) or self._back(node, value)
        held = list(value.tensors()) if value else []
        here = [each for each in held if each.device == self.device]
        if held and not here:
            return None
        if known is None and here and value and value.sort == "container":
            return self._from_snapshot(here[0]) or self._back(node, here[0])
        return self._back(node, known)

    def _back(self, node: ast.AST, known: Value | None) -> Verdict | None:
        if (node, known) in self._seen or len(self._seen) > _MAX_NODES:
            return None
        self._seen.add((node, known))
        self._scopes.append(syntax.scope_of(node))
        if isinstance(node, ast.Name) and self._is_moved_where_used(node, known):
            return None
        if isinstance(node, ast.Name):
            verdict = missed.of_name(self.flow, node, self.device) or self._name(node, known)
        elif isinstance(node, ast.Attribute) and not spellings.is_no_tensor(node):
            verdict = missed.of_name(self.flow, node, self.device) or self._first(self.flow.inputs(node), known)
        elif isinstance(node, ast.Subscript | ast.Starred):
            verdict = self._follow(node.value, known)
        elif known is None or known.origin is None:
            verdict = self._expression(node)
        else:
            verdict = self._passed_over(node, known)
        return verdict or (self._from_origin(known) if known else None)

    def _is_moved_where_used(self, use: ast.Name, known: Value | None) -> bool:
        """A dataset that is kept on the CPU and moved where it is used is not to blame for what is computed from it."""
        if self._stray is None or known is None or known.same_memory(self._stray) or self.device != "cpu":
            return False
        moves = missed.moves_in(self.flow, syntax.scope_of(use), "cpu")
        return any(self.flow.value(syntax.receiver(move)) is known for move in moves)

    def _name(self, use: ast.Name, known: Value | None) -> Verdict | None:
        found, passed = self.flow.definitions(use)
        if known is not None and (verdict := missed.skipped(self.flow, use, found, known)):
            return verdict
        for binding in found:
            if verdict := self._batch(binding, known) or self._first(self.flow.bound(binding), known):
                return verdict
        return self._first([*passed, *self.flow.fillings(use)], known)

    def _batch(self, binding: Binding, known: Value | None) -> Verdict | None:
        """Data that arrives on the CPU from a loop or a loader belongs there until the loop's body moves it."""
        value = binding.value
        drawn = isinstance(binding.statement, ast.For) or (value is not None and syntax.called(value) == "next")
        if self.device != "cpu" or value is None or syntax.called(value) == "range" or not (drawn or binding.path):
            return None
        if verdict := missed.beside(self.flow, binding, dict.fromkeys(self._scopes), self.device):
            return verdict
        if not drawn or known is None or self._is_dataset_on_gpu_but_for_this(value):
            return None
        if placed.is_copy_from_a_gpu(self.flow, known):
            return None  # no batch, but something that the program has put aside
        why = f"It comes from `{syntax.text(value)}` on the CPU, and nothing moves it."
        batch = self.flow.value(binding.target, even_if_rebound=True)
        fix = f"Move each batch as it arrives: `{advice.moving(ast.unparse(binding.target), batch)}`."
        return Verdict("input-not-moved", syntax.where(binding.target), why, fix, OMISSION)

    def _is_dataset_on_gpu_but_for_this(self, items: ast.expr) -> bool:
        values = (self.flow.value(node) for node in ast.walk(items))
        return any(each.on_gpu for value in values if value for each in value.tensors(depth=4))

    def _passed_over(self, node: ast.AST, known: Value) -> Verdict | None:
        """The tensor went through an expression or a helper that moves other tensors, and came out as it was."""
        if self.device != "cpu":
            return None
        if isinstance(node, ast.Call):
            made = self.flow.sources.at(known.origin)
            for function in self.flow.callees(node):
                if made is None or syntax.scope_of(made) is not function:
                    for move in missed.moves_in(self.flow, function, self.device):
                        return self._expression(move) or missed.partial(move)
        if isinstance(node, ast.DictComp | ast.ListComp | ast.Dict | ast.Tuple | ast.List):
            inside = set(ast.walk(node))
            moves = [move for move in missed.moves_in(self.flow, syntax.scope_of(node), self.device) if move in inside]
            if moves and self.flow.sources.at(known.origin) not in inside:
                return missed.partial(moves[0])
        return self._expression(node) if spellings.is_move(node, self.flow) else None

    def _expression(self, node: ast.AST) -> Verdict | None:
        if spellings.is_no_tensor(node):
            return None
        if not isinstance(node, ast.Call):
            return self._first(self.flow.inputs(node)) if not isinstance(node, ast.For) else None
        name = syntax.called(node)
        if name in ("load", "load_file") and syntax.imported(node.func).startswith(("torch", "safetensors")):
            return placed.loaded(node, self.device)
        argument = spellings.device_argument(node, self.flow)
        results = [] if spellings.is_factory(node) else self.flow.results(node)
        callee = self.flow.value(node.func)
        if callee and callee.is_a("DataParallel") and self.device != "cpu":
            return placed.gathered(self.flow, callee, self.device)
        weights = callee.weights() if callee and callee.is_module else []
        if weight := next((each for each in weights if each.device == self.device), None):
            return registered.explain(self.flow, weight) or self._first(results)
        if results:
            return self._of_callees(results)
        if argument is not None and spellings.is_none(argument, self.flow):
            return missed.to_none(node, argument)
        if argument is not None or spellings.is_move(node, self.flow) or spellings.is_factory(node):
            return self._placement(node, argument)
        # `torch.zeros_like(x, ...)` and `x.new_zeros(...)` take the device of `x` alone.
        return self._first(operands(node)[: 2 if name.endswith("_like") else 1 if name.startswith("new") else None])

    def _of_callees(self, results: list[ast.expr]) -> Verdict | None:
        """Where a call may run one of several functions, and each has a guilty line, none of them is named."""
        functions = dict.fromkeys(map(syntax.scope_of, results))
        found = (self._first(each for each in results if syntax.scope_of(each) is function) for function in functions)
        verdicts = [verdict for verdict in found if verdict]
        cause, listed = syntax.sole((verdict.cause for verdict in verdicts if verdict.cause), "it may come from here")
        if cause or not listed:
            return next(iter(verdicts), None)
        why, fix = "Several lines may have put it there.", f"Put it on `{advice.DEVICE}` on each of these lines."
        return Verdict("device-mismatch", None, why, fix, verdicts[0].weight, related=tuple(listed))

    def _own_weight(self, node: ast.AST) -> Value | None:
        """A weight of the module whose method holds a node, if all of its weights are on this device."""
        own = self.flow.value(syntax.variable_at(node, "self"))
        return own.weights()[0] if own and own.is_module and family.devices(own) == {self.device} else None

    def _never_ran(self, call: ast.Call) -> bool:
        """Whether this factory has made no tensor in the process, though tensors of its file have their lines."""
        if not spellings.always_allocates(call) or not (self._stray and self._stray.origin):
            return False  # compiled and scripted code allocates without lines
        lines = {site.line for site in self.flow.failure.snapshot.allocating if site.file == syntax.file_of(call)}
        return bool(lines) and lines.isdisjoint(range(call.lineno, syntax.last_line(call) + 1))

    def _placement(self, node: ast.Call, argument: ast.expr | None) -> Verdict | None:
        destination = spellings.destination(node, self.flow)
        if not spellings.may_be(destination, self.device) or self._never_ran(node):
            return None
        if argument is None and spellings.is_factory(node) and destination != "cuda":
            return placed.by_default(self.flow, node, self.device)
        model = argument.value if isinstance(argument, ast.Attribute) and argument.attr == "device" else None
        model = argument if syntax.called(node) == "type_as" else model
        if model is not None and syntax.text(model) != "self" and (verdict := self._follow(model)):
            return verdict if verdict.weight >= OMISSION else None  # it only takes after another tensor
        if destination is None and self.device == "cpu":
            return None
        if self.device == "cpu" and not isinstance(argument, ast.Constant) and (weight := self._own_weight(node)):
            return registered.explain(self.flow, weight)  # the line only follows its model
        return placed.on_purpose(self.flow, node, argument, destination, self.device)
