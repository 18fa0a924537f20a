"""A GPU is full. The lines that allocated the most are listed, and the one that keeps it all alive is blamed."""

from __future__ import annotations

import ast
import re
from pathlib import PurePath

from drygpu.diagnose import growth
from drygpu.diagnose.failure import Failure, Frame, Value
from drygpu.diagnose.reporting import located
from drygpu.diagnose.source import syntax
from drygpu.diagnose.source.flow import Flow
from drygpu.findings import Finding, Location
from drygpu.protocol.site import Site
from drygpu.protocol.snapshot import Held

_KIND = "out-of-memory"
_NOTABLE_LINE = 1 / 4  # of the memory; below this, changing the line would not make the job fit
_NOTABLE_CONTAINER = 1 / 3  # a little more, since a container of a fixed size is often meant to be large
_FEW_GRAPHS = 2  # a model's outputs are a container with a graph or two; more mean that steps pile up
_UNITS = {"bytes": 1, "KiB": 1 << 10, "MiB": 1 << 20, "GiB": 1 << 30}


def explain(failure: Failure) -> Finding | None:
    if "CUDA out of memory" not in failure.headline:
        return None
    gpu = int(match[1]) if (match := re.search(r"GPU (\d+)", failure.headline)) else 0
    rows = _by_line([row for row in failure.snapshot.memory if row.device == gpu])
    held = sum(row.bytes for row in rows)
    asked = (
        float(match[1]) * _UNITS[match[2]] if (match := re.search(r"allocate ([\d.]+) (\w+)", failure.headline)) else 0
    )
    situation = f"cuda:{gpu} is full: it holds {_size(held)} when {_size(asked)} more is needed."
    cause, why, fix = _reason(Flow(failure), rows, held, asked)
    return failure.finding(_KIND, f"{situation} {why}", cause, fix, detail=_table(rows))


def _by_line(rows: list[Held]) -> list[Held]:
    lines: dict[Site | None, Held] = {}
    for row in rows:
        known = lines.get(row.site, Held(row.device, row.site, 0, 0))
        lines[row.site] = known._replace(bytes=known.bytes + row.bytes, blocks=known.blocks + row.blocks)
    return sorted(lines.values(), key=lambda row: -row.bytes)


def _reason(flow: Flow, rows: list[Held], held: float, asked: float) -> tuple[Location | None, str, str]:
    if kept := _growing_container(flow, held):
        return kept
    if asked > held:
        fix = "Compute this step in chunks, or on smaller inputs."
        return flow.failure.crash, "This one allocation is most of it.", fix
    if carried := _carried(flow):
        return carried
    if evaluation := _evaluation_with_graph(flow.failure.frames):
        why = "The model is in eval mode, yet autograd keeps every activation."
        return evaluation, why, "Run this call under `torch.no_grad()`."
    top = next((row for row in rows if row.site), None)
    fix = "Use a smaller batch or model, mixed precision or activation checkpointing."
    if top is None or top.bytes < held * _NOTABLE_LINE:
        return None, "No one line holds much of it.", fix
    return located(top.site), f"What this line allocated holds {top.bytes / held:.0%} of it.", fix


def _growing_container(flow: Flow, held: float) -> tuple[Location, str, str] | None:
    """A container that grows by a graph or a GPU tensor at every step."""
    notable = held * _NOTABLE_CONTAINER
    grown = [value for value in flow.failure.objects if value.graphs > _FEW_GRAPHS or value.gpu_bytes > notable]
    grown.sort(key=lambda value: (value.graphs > _FEW_GRAPHS, value.length), reverse=True)
    for container in grown:
        if node := growth.store_into(flow, container):
            name, count = syntax.text(node), container.length
            if container.graphs > _FEW_GRAPHS:
                why = f"`{name}` keeps {count} results, each with its whole autograd graph."
                fix = "Store `.item()` or `.detach()` of the result, and evaluate under `torch.no_grad()`."
                return syntax.where(node), why, fix
            why = f"`{name}` keeps {count} results, {_size(container.gpu_bytes)} in all, on the GPU."
            return syntax.where(node), why, "Store `.cpu()` of each result, or only what is needed of it."
    return None


def _carried(flow: Flow) -> tuple[Location, str, str] | None:
    """A running total or a recurrent state whose graph reaches back through every step so far."""
    sizes = {
        node: max((tensor.graph_nodes for value in _held(flow, node) for tensor in value.tensors()), default=0)
        for node in flow.sources.nodes()
        if _is_carried(flow, node)
    }
    if not any(sizes.values()):
        return None
    node = max(sizes, key=sizes.__getitem__)
    why = f"`{syntax.text(node)}` is carried from step to step with its autograd graph, "
    why += "so no step's activations are freed."
    return syntax.where(syntax.statement_of(node)), why, "Carry `.item()` or `.detach()` of the value."


def _is_carried(flow: Flow, target: ast.AST) -> bool:
    """Whether an assignment computes its target from the value that it had in the step before."""
    if not isinstance(target, ast.Name | ast.Attribute | ast.Subscript) or not syntax.is_store(target):
        return False
    statement, function = syntax.statement_of(target), syntax.function_name(target)
    if isinstance(target, ast.Name):  # a variable lasts only while its loop runs
        running = {above for now in flow.running_nodes for above in syntax.ancestors(now)}
        if syntax.loop_of(target) not in running or function == "forward":
            return False
    alike = (each for each in ast.walk(statement) if each is not target and type(each) is type(target))
    is_read = isinstance(statement, ast.AugAssign) or syntax.text(target) in map(syntax.text, alike)
    return is_read and function != "__init__" and not _is_reset_each_step(target)


def _held(flow: Flow, node: ast.AST) -> list[Value]:
    if value := flow.value(node, even_if_rebound=True):
        return [value]
    owner = syntax.class_of(node)
    if not isinstance(node, ast.Attribute) or owner is None:
        return []
    return [
        each.members[node.attr] for each in flow.failure.objects if each.is_a(owner.name) and node.attr in each.members
    ]


def _is_reset_each_step(target: ast.AST) -> bool:
    """`loss = f(x); loss = loss + penalty` and `x = x.cuda()` carry nothing from the step before."""
    loop, start = syntax.loop_of(target), syntax.start(syntax.statement_of(target))
    stores = (node for node in (ast.walk(loop) if loop else ()) if syntax.is_store(node) and syntax.start(node) < start)
    return syntax.text(target) in map(syntax.text, stores)


def _evaluation_with_graph(frames: list[Frame]) -> Location | None:
    for position, frame in enumerate(frames):
        if (own := frame.module) and frame.function == "_call_impl":
            graphs = any(value.grad_fn for later in frames[position:] for value in later.locals.values())
            caller = next((earlier for earlier in reversed(frames[:position]) if earlier.user), None)
            return caller.location() if caller and graphs and own.scalar("training") is False else None
    return None


def _table(rows: list[Held]) -> str | None:
    lines = [
        f"{_size(row.bytes):>10}  {row.blocks:>5} {'tensor ' if row.blocks == 1 else 'tensors'}  {_place(row.site)}"
        for row in rows[:6]
    ]
    return "\n".join(["Live GPU memory, by the line that allocated it:", *lines]) if lines else None


def _place(site: Site | None) -> str:
    return f"{PurePath(site.file).name}:{site.line}" if site else "backward passes and libraries"


def _size(count: float) -> str:
    unit = next((unit for unit in ("GiB", "MiB", "KiB") if count >= _UNITS[unit]), "bytes")
    return f"{count / _UNITS[unit]:.1f} {unit}".replace(".0 ", " ")
