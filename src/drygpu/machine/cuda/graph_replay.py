"""The operator calls of one CUDA graph, and their replay.

Like a real graph, a tape refers to memory and not to tensors. Binding a variable to a new tensor after the capture
changes nothing, and Python numbers keep the values that they had.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor, UntypedStorage
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._pytree import tree_leaves, tree_map_only


class Memory:
    """A storage. One that the graph allocates is not kept alive, so temporaries cost what they do in eager mode."""

    def __init__(self, storage: UntypedStorage, *, allocated: bool) -> None:
        self._weak = StorageWeakRef(storage)  # it also keeps the storage's address from being reused
        self._kept = None if allocated else storage
        self.allocated = allocated
        self.last_step = 0

    def storage(self) -> UntypedStorage | None:
        return UntypedStorage._new_with_weak_ptr(self._weak.cdata)


class View:
    """Where a tensor lay when it was captured."""

    def __init__(self, memory: Memory, tensor: Tensor) -> None:
        self.memory, self.dtype = memory, tensor.dtype
        self._geometry = tensor.storage_offset(), tensor.shape, tensor.stride()
        self._conjugate, self._negative = tensor.is_conj(), tensor.is_neg()

    def over(self, storage: UntypedStorage) -> Tensor:
        tensor = torch.empty(0, dtype=self.dtype, device=storage.device).set_(storage, *self._geometry)
        torch._C._set_conj(tensor, self._conjugate)
        torch._C._set_neg(tensor, self._negative)
        return tensor


class Draws:
    """A graph's use of one generator: each replay takes the next `length` of its sequence, as eager mode would."""

    def __init__(self, generator: torch.Generator) -> None:
        self.generator, self.state = generator, generator.graphsafe_get_state()
        self.start, self.length = generator.get_offset(), 0


class Draw(NamedTuple):
    """One random operator's place in that sequence. Offsets repeat where activation checkpointing rewound it."""

    draws: Draws
    offset: int

    @contextlib.contextmanager
    def positioned(self) -> Iterator[None]:
        """Inside this block, the generator stands where the operator must draw."""
        generator, state = self.draws.generator, self.draws.state
        current = generator.graphsafe_get_state()
        generator.graphsafe_set_state(state)
        state.set_offset(self.draws.start + self.offset)
        try:
            yield
        finally:
            generator.graphsafe_set_state(current)


@dataclass
class Step:
    op: Any
    arguments: tuple[Any, Any]  # positional and keyword, with views in the place of tensors
    results: dict[int, View]  # those in new memory, by their position among the leaves
    device: int
    draw: Draw | None

    def views(self) -> list[View]:
        return [leaf for leaf in tree_leaves((self.arguments, self.results)) if isinstance(leaf, View)]


@dataclass
class Tape:
    steps: list[Step] = field(default_factory=list)
    draws: dict[object, Draws] = field(default_factory=dict)

    def append(self, step: Step) -> None:
        for view in step.views():
            view.memory.last_step = len(self.steps)
        self.steps.append(step)

    def replay(self) -> None:
        for draws in self.draws.values():
            draws.start = draws.state.get_offset()
        temporaries: dict[Memory, UntypedStorage] = {}
        with torch._C.DisableTorchFunction(), torch._C._DisableAutocast(), torch.no_grad():
            for number, step in enumerate(self.steps):
                with torch.cuda.device(step.device):
                    _run(step, temporaries)
                for view in step.views():
                    if view.memory.last_step == number:
                        temporaries.pop(view.memory, None)
        for draws in self.draws.values():
            draws.state.set_offset(draws.start + draws.length)


def _run(step: Step, temporaries: dict[Memory, UntypedStorage]) -> None:
    def tensor(view: View) -> Tensor:
        return view.over(temporaries[view.memory] if view.memory in temporaries else view.memory.storage())

    args, kwargs = tree_map_only(View, tensor, step.arguments)
    with step.draw.positioned() if step.draw else contextlib.nullcontext():
        results = tree_leaves(step.op(*args, **kwargs))
    wait_for_collectives(results)
    for position, view in step.results.items():
        storage = view.memory.storage()
        if storage is None or not storage.nbytes():
            temporaries[view.memory] = results[position].untyped_storage()
        else:
            storage.copy_(results[position].untyped_storage(), non_blocking=True)


def wait_for_collectives(results: list[Any]) -> None:
    """A tape runs its steps one after another, so a collective must finish before the next step."""
    for result in results:
        if isinstance(result, torch.ScriptObject) and result._type().name() == "Work":
            torch.distributed.Work.unbox(result).wait()
