"""Fixes that can be pasted: they use the program's own names, and suit the type of what they move."""

from __future__ import annotations

import ast
from collections.abc import Callable, Iterator

from drygpu.diagnose.failure import Value
from drygpu.diagnose.misplaced import family
from drygpu.diagnose.source import bindings, syntax
from drygpu.diagnose.source.flow import Flow

DEVICE = "<device>"  # in a fix, this stands for the right device until `with_device` spells it
NEW_KEYS = " That adds keys to `state_dict()`, so checkpoints from before the change will lack them."
_LONGEST = 70  # longer code is described instead of quoted, so that a fix stays a line or two


def replace(old: ast.AST, new: str, otherwise: str) -> str:
    code = ast.unparse(old)
    return f"Replace `{code}` with `{new}`." if len(code) <= _LONGEST and "\n" not in code else otherwise


def move(node: ast.AST, device: str = DEVICE) -> str:
    code = ast.unparse(node)
    code = code if isinstance(node, ast.Name | ast.Attribute | ast.Subscript | ast.Call) else f"({code})"
    return replace(node, f"{code}.to({device})", f"Move `{syntax.text(node, 40)}` with `.to({device})`.")


def moving(name: str, batch: Value | None, device: str = DEVICE) -> str:
    """The statement that moves a variable, whether it holds a tensor, a flat dict or list, or anything else."""
    if batch is not None and (batch.is_tensor or batch.is_module):
        return f"{name} = {name}.to({device})"
    if batch is not None and batch.type in ("dict", "list") and list(batch.tensors(1)) == list(batch.tensors()):
        item = f"v.to({device})"
        item += "" if all(each.is_tensor for each in batch.members.values()) else ' if hasattr(v, "to") else v'
        whole = f"{{k: {item} for k, v in {name}.items()}}" if batch.type == "dict" else f"[{item} for v in {name}]"
        return f"{name} = {whole}"
    return f"import drygpu; {name} = drygpu.place({name}, {device})"


def with_device(flow: Flow, fix: str, node: ast.AST | None, wanted: str) -> str:
    """Spell `DEVICE` in a way that means the `wanted` device on the line of `node`."""
    current = family.replica_device(flow.failure) or f"cuda:{flow.failure.snapshot.device or 0}"
    wanted = wanted if wanted == "cpu" or wanted.startswith("cuda:") else current
    literal = '"cuda"' if wanted == current else f'"{wanted}"'
    spellings = _spellings(flow, node, wanted, current) if node is not None and DEVICE in fix else iter(())
    # `x.to(x.device)` would drop a move that the function's other callers may need.
    return fix.replace(
        DEVICE, next((each for each in spellings if f"`{each.removesuffix('device')}to(" not in fix), literal)
    )


def _spellings(flow: Flow, node: ast.AST, wanted: str, current: str) -> Iterator[str]:
    """A module takes its device from its inputs or weights, and other code from the program's own variable."""
    scope = syntax.scope_of(node)
    names = [getattr(each, "arg", None) or getattr(each, "id", None) for each in syntax.within(scope)]
    file_globals = flow.failure.globals.get(syntax.file_of(node), {})
    uses = [syntax.variable_at(node, name) for name in dict.fromkeys([*names, *file_globals]) if name]
    held = {use.id: value for use in uses if _is_defined(flow, use) and (value := _value(flow, use))}
    tensors = [name for name, each in held.items() if each.is_tensor and each.device == wanted]
    like = [f"{name}.device" for name in tensors if not held[name].parameter]
    means_wanted = _test_for(flow, wanted, current)
    chosen = [name for name, each in held.items() if isinstance(each.value, str) and means_wanted(name, each)]
    settings = [name for name, each in _with_members(held, node) if means_wanted(name, each)]
    if (own := held.get("self")) is None or not own.is_module or syntax.function_name(node) == "__init__":
        models = [name for name, each in held.items() if each.is_module and name != "self"]
        models = [name for name in models if _first_parameter_is_on(held[name], wanted)]
        yield from (*chosen, *like, *(f"next({name}.parameters()).device" for name in models), *settings)
        return
    weights = (name for name, each in own.state() if each.device == wanted)
    yield from (each for each in like if each.partition(".")[0] not in file_globals)
    for name in weights:
        yield "self" + "".join(f"[{step}]" if step.isdecimal() else f".{step}" for step in name.split(".")) + ".device"
    yield from (*like, *chosen, *settings)


def _test_for(flow: Flow, wanted: str, current: str) -> Callable[[str, Value], bool]:
    """A test of whether an expression, given with its value, is the program's name for the `wanted` device."""
    arguments = (syntax.argument(call, 0, "device") for call in flow.sources.calls("to", "cuda", "set_device"))
    used_as_device = {ast.unparse(each) for each in arguments if each}

    def means_wanted(code: str, held: Value) -> bool:
        if family.replica_device(flow.failure):
            return False  # every DataParallel replica would read the same device
        if held.type == "int":  # a number such as `rank` may equal the index by chance
            return code in used_as_device and f"cuda:{held.value}" == wanted
        return held.value == wanted or (held.value == "cuda" and wanted == current)

    return means_wanted


def _with_members(held: dict[str, Value], node: ast.AST) -> Iterator[tuple[str, Value]]:
    """The variables, and then what they hold, such as `args.device` and `config['device']`, if it is set by then."""
    yield from held.items()
    later = (each for each in syntax.within(syntax.scope_of(node)) if syntax.start(each) >= syntax.start(node))
    unset = {ast.unparse(each) for each in later if syntax.is_store(each)}
    for name, holder in held.items():
        has_names = holder.sort in ("object", "module") or holder.type == "dict"
        for key, member in holder.members.items() if has_names else ():
            code = f"{name}[{key!r}]" if holder.type == "dict" else f"{name}.{key}"
            if key.isidentifier() and not key.startswith("_") and code not in unset:
                yield code, member


def _first_parameter_is_on(module: Value, device: str) -> bool:
    return family.devices(module) == {device} and any(tensor.parameter for tensor in module.weights())


def _is_defined(flow: Flow, use: ast.Name) -> bool:
    scope = syntax.scope_of(use)
    _, is_certain = bindings.reaching(use)
    if bindings.parameter(scope, use.id) or is_certain:
        return True
    if isinstance(scope, ast.Module) or bindings.all_in(scope, use.id):
        return False
    # A global must be set before the file's own statements first lead to this function.
    tree = flow.sources.tree(syntax.file_of(use))
    first = min((each.position for each in bindings.all_in(tree, use.id)), default=(0, 0)) if tree else (0, 0)
    functions = [scope]
    for function in functions:
        for call in flow.callers(function):
            if (caller := syntax.scope_of(call)) is tree and syntax.start(call) < first:
                return False
            functions += [caller] if caller not in functions and not isinstance(caller, ast.Module) else []
    return True


def _value(flow: Flow, use: ast.Name) -> Value | None:
    """A function that has returned is known by what it was passed."""
    found, passed = flow.definitions(use)
    given = [] if found else [flow.value(each) for each in passed]
    all_alike = len({each and (each.sort, each.device, each.value) for each in given}) == 1
    return flow.value(use) or (given[0] if all_alike else None)
