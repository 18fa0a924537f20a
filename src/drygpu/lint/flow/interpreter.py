"""The interpreter's state: the call stack, the machine's settings, and branches that can be undone."""

from __future__ import annotations

import ast
import contextlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple, cast

from drygpu.lint.flow.definitions import Function, Scope
from drygpu.lint.flow.events import Call, Collective, Divergence, Exit, Mismatch
from drygpu.lint.flow.joins import join, join_places
from drygpu.lint.flow.paths import Path, Turn, are_compatible
from drygpu.lint.flow.placed import CPU, Module, Tensor
from drygpu.lint.flow.values import FALSE, TRUE, Slots, Unknown, Value, clock
from drygpu.lint.source import SourceNode

if TYPE_CHECKING:
    from drygpu.lint.flow.project import Project

_ABSENT: Any = object()
# How many statements a deep and a shallow walk may spend on calls and on unrolled loops. The work can double with each
# level of calls, so there has to be a limit. A deep walk takes about half a second to reach it.
DEEP_BUDGET, SHALLOW_BUDGET = 20_000, 400
_MAX_TURNS = 32  # a function with hundreds of early returns must not take quadratic time


class Change(NamedTuple):
    slots: Slots
    key: Any
    value: Any


Changes = dict[tuple[int, Any], Change]  # by the id of the slots and the key


class Attempt(NamedTuple):
    """What a branch returned, and the changes that it made before they were undone."""

    result: Any
    changes: Changes


class VisibleDevices(NamedTuple):
    """An assignment to CUDA_VISIBLE_DEVICES. `numbers` is None unless it is a constant text."""

    numbers: str | None
    site: SourceNode


class World:
    """The settings of the process. Where two branches set one differently, it is UNKNOWN afterwards."""

    default_device: Value | None
    default_device_set: SourceNode | Unknown | None = None
    default_dtype: Call | Unknown | None = None
    current_device: Value | None = None
    visible_devices: VisibleDevices | Unknown | None = None
    uses_gpu: SourceNode | Unknown | None = None
    cpu_fallback: SourceNode | Unknown | None = None  # a choice of the CPU for machines without a GPU
    forked_after_cuda: SourceNode | Unknown | None = None
    grad: Value
    autocast: SourceNode | Value  # where it was switched on
    use_deterministic_algorithms: Call | Unknown | None = None
    saved: Value | None = None  # what the one `torch.save` so far was given
    process_group: SourceNode | Unknown | None = None
    backend: Value | None = None
    wrapped_for_ranks: SourceNode | Unknown | None = None
    rank_is_local: bool | Unknown = False  # the job runs on one machine
    seeded_by_rank: bool | Unknown | None = None
    on_some_ranks: bool = False  # a branch that depends on the rank is running

    def __init__(self) -> None:
        self.__dict__ = Slots()
        self.default_device, self.grad, self.autocast = CPU, TRUE, FALSE


@dataclass(eq=False)
class Frame:
    scope: Scope
    function: Function | None = None
    caller: SourceNode | None = None
    returned: list[Value] = field(default_factory=list)
    yielded: list[Value] = field(default_factory=list)
    loops: int = 0
    breaks: int = 0  # how many have been met in the innermost loop
    carried: dict[str, Value] = field(default_factory=dict)  # tensors from before a loop that its passes replace
    divergences: list[Divergence] = field(default_factory=list)  # waiting for their loop or function to end


class Interpreter(ABC):
    """One walk from one entry point.

    A `deep` walk follows a program through its calls and into its models. A shallow one follows only nearby
    helpers, which is enough for a library and keeps the time linear.
    """

    def __init__(self, project: Project, scope: Scope, *, deep: bool) -> None:
        self.project = project
        self.deep = deep
        self.budget = DEEP_BUDGET if deep else SHALLOW_BUDGET
        self.path: Path = frozenset()
        self.tell: Callable[..., None] = lambda event, *details: None  # calls the rules' `on_<event>(*details)`
        self.frame = Frame(scope)
        self.frames = [self.frame]
        self.visits: dict[ast.AST, int] = {}  # how often each function has been entered
        self.calling: list[Module] = []  # the modules whose forward is running, outermost first
        self.loops: list[SourceNode] = []
        self.collectives: list[Collective] = []
        self.uses_gpu = False  # on any branch, and in any process
        self.methods: set[str] = set()  # the names of the modules' methods that have run
        self.is_script = False  # the walk started at the top level of a file
        self.alone = False  # the walk checks a module class that no program uses, on the device HOME
        self.world = World()
        self._epoch = 0
        self._trail: Changes = {}

    @abstractmethod
    def evaluate(self, node: ast.expr) -> Value: ...

    @abstractmethod
    def execute(self, block: list[ast.stmt]) -> Exit: ...

    @abstractmethod
    def assign(self, target: ast.expr, value: Value) -> None: ...

    @abstractmethod
    def call(self, callee: Value, call: Call) -> Value: ...

    def site(self, node: ast.AST) -> SourceNode:
        return SourceNode(self.frame.scope.source, node)

    def callers(self) -> tuple[SourceNode, ...]:
        """The calls that led here, outermost first."""
        return tuple(frame.caller for frame in self.frames if frame.caller)

    @property
    def receiver(self) -> Value | None:
        """The `self` of the innermost method that is running."""
        methods = (frame.function for frame in reversed(self.frames) if frame.function and frame.function.receiver)
        return next((method.receiver for method in methods), None)

    @property
    def is_constructing(self) -> bool:
        """Whether a module's `__init__` is running."""
        methods = (frame.function for frame in self.frames if frame.function)
        return any(method.name == "__init__" and isinstance(method.receiver, Module) for method in methods)

    @property
    def replicating(self) -> Module | None:
        """The DataParallel whose replica is running."""
        return next((module for module in self.calling if module.type == "torch.nn.DataParallel"), None)

    def store(self, slots: Slots, key: Any, value: Any) -> None:
        """Every change of state goes through here, so that a branch can be undone."""
        if slots.born < self._epoch and (id(slots), key) not in self._trail:
            self._trail[id(slots), key] = Change(slots, key, slots.get(key, _ABSENT))
        slots[key] = value

    def remember(self, **settings: object) -> None:
        """Change the `World`."""
        for name, value in settings.items():
            self.store(cast(Slots, vars(self.world)), name, value)

    @contextlib.contextmanager
    def setting(self, **settings: object) -> Iterator[None]:
        """Change the `World` for a while."""
        before = {name: getattr(self.world, name) for name in settings}
        vars(self.world).update(settings)
        yield
        vars(self.world).update(before)

    def tell_call(self, call: Call) -> None:
        self.tell(f"call {call.name}", call)
        self.tell(f"call {call.name.partition('.')[0]}.*", call)

    def turn(self, choice: ast.AST, way: int) -> None:
        """Record which side of an undecided test is being walked, until the end of the block or attempt."""
        if len(self.path) < _MAX_TURNS:
            self.path |= {Turn(self.site(choice), way)}

    def reach(self, node: ast.AST) -> None:
        """Keep for this node the turns that were taken on every way to it so far."""
        before = self.project.reached.setdefault(node, self.path)
        if before is not self.path:
            self.project.reached[node] = before & self.path

    def can_follow(self, *sites: SourceNode | None) -> bool:
        """Whether one run can pass through all of these places and get here."""
        reached = self.project.reached
        around = ([site.node, *site.ancestors()] for site in sites if site)
        paths = [next((reached[node] for node in nodes if node in reached), frozenset()) for nodes in around]
        return are_compatible([self.path, *paths])

    def has_happened(self, event: SourceNode | Unknown | None) -> bool:
        """Whether something that the `World` remembers may have happened on the way here."""
        return self.can_follow(event) if isinstance(event, SourceNode) else event is not None

    def mismatch(self, site: SourceNode, stray: Tensor | Module, other: Tensor | Module) -> None:
        """Tell the rules that two operands are on different devices, unless a finding has said why already."""
        devices = [device for device in (stray.device, other.device) if device and device.is_gpu]
        has_chosen_ranks = self.world.on_some_ranks or any(frame.divergences for frame in self.frames)
        if has_chosen_ranks and len(devices) == 2 and "rank" in (device.index for device in devices):
            return  # under `if rank == 0`, the rank's GPU is cuda:0
        places = stray.placed_at, other.placed_at
        if not any(place in self.project.blamed for place in places) and self.can_follow(*places):
            self.tell("mismatch", Mismatch(site, stray, other))

    def attempt(self, branch: Callable[[], Any]) -> Attempt:
        """Run `branch`, then undo it."""
        outer = self._epoch, self._trail, self.path
        self._epoch, self._trail = next(clock), {}
        changes = self._trail
        result = branch()
        for place, (slots, key, before) in changes.items():
            changes[place] = Change(slots, key, slots[key])
            if before is _ABSENT:
                del slots[key]
            else:
                slots[key] = before
        self._epoch, self._trail, self.path = outer
        return Attempt(result, changes)

    def apply(self, changes: Iterable[Change]) -> None:
        for change in changes:
            self.store(*change)

    def merge(self, one: Changes, other: Changes, since: int) -> None:
        """Go on with what holds after either of two paths."""
        for place, (slots, key, _) in (one | other).items():
            before = slots.get(key, _ABSENT)
            first = one[place].value if place in one else before
            second = other[place].value if place in other else before
            if first is _ABSENT or second is _ABSENT:
                self.store(slots, key, second if first is _ABSENT else first)
            elif key == "device" and "moved" in slots:
                self.store(slots, key, join_places(first, second))
            else:
                self.store(slots, key, join(first, second, since))
