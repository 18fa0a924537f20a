"""Variables, classes and attributes: finding what a name stands for."""

from __future__ import annotations

import ast
import builtins
import dataclasses
import re

from drygpu.lint.flow.conventions import by_name
from drygpu.lint.flow.definitions import Class, External, Function, Import, Scope, external
from drygpu.lint.flow.events import Assignment, Call, Lookup
from drygpu.lint.flow.interpreter import Interpreter
from drygpu.lint.flow.joins import EITHER
from drygpu.lint.flow.objects import Super
from drygpu.lint.flow.placed import GUESS, PLACED, SURE, Built, Device, Holder, Module, Object, Origin, Part, Tensor
from drygpu.lint.flow.project import Namespace
from drygpu.lint.flow.values import UNKNOWN, Assumed, Const, Mapping, Rank, Sequence, Value, leaves
from drygpu.lint.source import SourceNode

COMPILED = "torch.compile"
_BUILTINS = {name: external(name) for name in dir(builtins)}
_MODULE_BASES = re.compile(
    r"^torch\.nn\.[A-Z](?!arameter$)|(Lightning|Script|Graph)Module$|(Pre[Tt]rained|For\w+)Model$"
)
NAMES_MODEL = re.compile(
    r"model|backbone|net(work)?s?\b|encoder|decoder|head|neck|teacher|expert|block|layer|hub\.load", re.IGNORECASE
)
_TENSOR_VIEWS = frozenset({"T", "mT", "H", "mH", "data", "real", "imag", "values", "indices"})
_NOT_TENSORS = frozenset({"shape", "dtype", "ndim", "requires_grad", "layout"})
_OUTPUT_FIELDS = re.compile(r"loss|logits|\w*hidden_state|\w+_output|sample")


def look_up(it: Interpreter, name: str, scope: Scope | None = None) -> Value:
    scope = (scope or it.frame.scope).defining(name)
    value = scope.names.get(name)
    if value is None:
        return _BUILTINS.get(name) or (scope.stars and it.project.starred(scope, name)) or UNKNOWN
    return it.project.resolve(value) if type(value) is Import else value


def bind(it: Interpreter, name: str, value: Value) -> None:
    scope = it.frame.scope
    if name in scope.outer_names and scope.parent:
        scope = scope.parent.defining(name)
    it.store(scope.names, name, value)


def refine(it: Interpreter, node: ast.AST | None, value: Value) -> None:
    """Replace what a variable, or an attribute of one, is known to hold, without telling the rules."""
    if isinstance(node, ast.Name):
        it.store(it.frame.scope.defining(node.id).names, node.id, value)
    elif isinstance(node, ast.Attribute) and isinstance(node.value, ast.Name):
        owner = look_up(it, node.value.id)
        if isinstance(owner, Object):
            it.store(owner.attributes, node.attr, value)


def lineage(it: Interpreter, cls: Class) -> list[Class | str]:
    """The class and its bases, nearest first. A library's class is its name, and one that is not known is ""."""
    if cls.lineage is None:
        cls.lineage = [cls]
        for node in cls.node.bases:
            base = _evaluate_base(it, node.value if isinstance(node, ast.Subscript) else node, cls.scope)
            more = lineage(it, base) if isinstance(base, Class) else [base.name if isinstance(base, External) else ""]
            if base is not cls:
                cls.lineage = [cls, *(known for known in cls.lineage[1:] if known not in more), *more]
    return cls.lineage


def is_module_class(it: Interpreter, cls: Class) -> bool:
    bases = [base for base in lineage(it, cls) if isinstance(base, str)]
    if any(_MODULE_BASES.search(base) for base in bases):
        return True
    foreign = any(base.startswith(("transformers.", "timm.", "torchvision.models.", "diffusers.")) for base in bases)
    return foreign and member(it, cls, "forward") is not None


def member(it: Interpreter, cls: Class, name: str, after: Class | None = None) -> Value | None:
    if after is None and name in cls.members:
        return cls.members[name]
    order = lineage(it, cls)
    for base in order[order.index(after) + 1 if after in order else 0 :]:
        if isinstance(base, Class) and name in base.members:
            return base.members[name]
    return None


def attribute(it: Interpreter, owner: Value, name: str, node: ast.expr) -> Value:
    if isinstance(owner, External):
        return external(f"{owner.name}.{name}")
    if isinstance(owner, Tensor):
        return _of_tensor(it, owner, name, node)
    if isinstance(owner, Object):
        return _of_object(it, owner, name, node)
    if isinstance(owner, Namespace):
        return it.project.member(owner, name) or UNKNOWN
    if isinstance(owner, Class):
        found = member(it, owner, name) or UNKNOWN
        return found.bound(owner) if isinstance(found, Function) and "classmethod" in found.decorators else found
    if isinstance(owner, Device):
        if name == "type":
            return Assumed("cuda") if owner.is_gpu else Const("cpu")
        if name == "index" and isinstance(owner.index, int):
            return Const(owner.index)
        return Rank(None) if name == "index" and owner.index == "rank" else UNKNOWN
    if name == "device":
        return Device("some")
    return owner if isinstance(owner, Part) else by_name(it, name, it.site(node))


def set_attribute(it: Interpreter, owner: Object, name: str, value: Value, site: SourceNode) -> None:
    previous = owner.attributes.get(name)
    if isinstance(owner, Module):
        if isinstance(value, Function):
            value = dataclasses.replace(value, stored=site)
        elif isinstance(value, Tensor):
            if role := (isinstance(previous, Tensor) and previous.role) or value.role:
                value = value.but(role=role, origin=Origin("weight", site, owner))
            else:
                value = value.but(origin=value.origin and value.origin._replace(holder=Holder(owner, name, site)))
        elif isinstance(value, (Sequence, Mapping)):
            owner.containers = {**owner.containers, name: site}
            for leaf in leaves(value):
                if isinstance(leaf, Function) and (leaf.scope.parent or leaf.receiver):
                    leaf.stored = site
    it.store(owner.attributes, name, value)
    if isinstance(owner, Module):
        it.tell("assignment", Assignment(site, owner, name, value, previous))


def _record_holder(container: Value, holder: Holder) -> None:
    """Note on the contents of a plain list or dict which attribute of a module holds them."""
    for leaf in leaves(container):
        if isinstance(leaf, Tensor) and leaf.origin and not leaf.origin.holder:
            leaf.origin = leaf.origin._replace(holder=holder)
        elif isinstance(leaf, Built) and NAMES_MODEL.search(holder.name):
            leaf.known_module = leaf.candidate


def _evaluate_base(it: Interpreter, node: ast.expr, scope: Scope) -> Value:
    if isinstance(node, ast.Attribute):
        owner = _evaluate_base(it, node.value, scope)
        return attribute(it, owner, node.attr, node) if isinstance(owner, (External, Namespace)) else UNKNOWN
    return look_up(it, node.id, scope) if isinstance(node, ast.Name) else UNKNOWN


def _of_tensor(it: Interpreter, tensor: Tensor, name: str, node: ast.expr) -> Value:
    if name == "device":
        return tensor.device or Device("some")
    if name == "is_cuda":
        return Assumed(tensor.device.is_gpu) if tensor.device else UNKNOWN
    if name in _NOT_TENSORS:
        if name == "shape" and tensor.evidence == GUESS:
            refine(it, getattr(node, "value", None), tensor.but(evidence=PLACED))
        return UNKNOWN
    if name == "grad":
        return Tensor(tensor.device, tensor.dims)
    if name in ("T", "mT") and tensor.dims > 1:
        return tensor.but(mark=None if tensor.marked("strided") else ("strided", it.site(node)))
    if name in _TENSOR_VIEWS:
        return tensor.but(graph=frozenset()) if name == "data" else tensor.but()
    if tensor.evidence < SURE and _OUTPUT_FIELDS.fullmatch(name):
        gathered = tensor.marked("gathered outputs") if name == "loss" else None
        return tensor.but(dims=0, dtype=None, evidence=SURE, mark=gathered and ("gathered", gathered))
    return UNKNOWN


def _of_object(it: Interpreter, owner: Object, name: str, node: ast.expr) -> Value:
    if isinstance(owner, Super):
        cls = getattr(owner.instance, "cls", None)
        found = member(it, cls, name, owner.after) if cls else None
        return found.bound(owner.instance) if isinstance(found, Function) else UNKNOWN
    if owner.type == COMPILED and name not in owner.attributes:
        return attribute(it, owner.attributes["_orig_mod"], name, node)
    value = owner.attributes.get(name)
    if isinstance(owner, Module) and owner.is_watched:
        it.tell("read", Lookup(it.site(node), owner, name))
    if value is not None:
        if isinstance(owner, Module):
            if it.calling and it.deep:
                it.tell("use", Lookup(it.site(node), owner, name))
            if name in owner.containers:
                _record_holder(value, Holder(owner, name, owner.containers[name]))
        named = by_name(it, name, it.site(node)) if value is UNKNOWN or isinstance(value, Built) else UNKNOWN
        return value if named is UNKNOWN else named
    value = member(it, owner.cls, name) if owner.cls else None
    if isinstance(value, Function):
        if "property" in value.decorators or "cached_property" in value.decorators:
            result = it.call(value.bound(owner), Call("", it.site(node), []))
            if result is not UNKNOWN or name != "device":
                return result if result is not UNKNOWN else by_name(it, name, it.site(node))
        elif "staticmethod" in value.decorators:
            return value
        else:
            return value.bound(owner.cls if owner.cls and "classmethod" in value.decorators else owner)
    elif value is not None:
        return value
    if isinstance(owner, Module) and owner.type != EITHER:
        if owner.inner:
            it.tell("missing_attribute", Lookup(it.site(node), owner, name))
        elif name == "weight" and owner.weighted:
            return owner.any_weight()
        elif name == "device" and owner.device:
            return owner.device
    found = Device("some") if name == "device" else by_name(it, name, it.site(node))
    if found is UNKNOWN and isinstance(owner, Module) and (owner.opaque or name == "_modules"):
        return Part(owner)
    return found
