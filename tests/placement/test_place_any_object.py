"""Each tensor is moved, or named in a warning. The meta device stands in for a GPU."""

import collections
import dataclasses
import enum
import functools
import logging
import random
import threading
import types
import weakref
from collections.abc import Mapping, Sequence

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from drygpu import place
from drygpu.placement import NotMovedWarning

pytestmark = pytest.mark.filterwarnings("error::drygpu.placement.NotMovedWarning")

Pair = collections.namedtuple("Pair", "x label")


class Plain:
    def __init__(self, x):
        self.x, self.lock, self.log = x, threading.Lock(), logging.getLogger(__name__)

    def __getstate__(self):
        return {}


class Slots:
    __slots__ = ("__hidden", "unset")

    def __init__(self, x):
        self.__hidden = x

    x = property(lambda self: self.__hidden)


class AttrDict(dict):
    def __init__(self, x):
        super().__init__(x=x)
        self.__dict__ = self


class FrozenDict(dict):
    __getattr__ = dict.__getitem__
    __setitem__ = __setattr__ = None


class ReadOnly(Mapping):
    def __init__(self, x):
        self._x = x

    def __getitem__(self, key):
        return {"x": self._x}[key]

    def __iter__(self):
        return iter(["x"])

    def __len__(self):
        return 1


class Row(Sequence):
    def __init__(self, x):
        self._items = (x,)

    def __getitem__(self, index):
        return self._items[index]

    def __len__(self):
        return 1


class OnDemand(ReadOnly):
    def __getitem__(self, key):
        return torch.ones(1)


@dataclasses.dataclass(frozen=True, slots=True)
class Record:
    x: object


def with_attribute(base):
    def make(x):
        obj = cls()
        obj.x = x
        return obj

    cls = type(f"My{base.__name__}", (base,), {})
    return make


def attribute(obj):
    return obj.x


def entry(obj):
    return obj["x"]


def first(obj):
    return next(iter(obj))


# How to put a value in, and how to get it out.
HOLDERS = {
    "plain": (Plain, attribute),
    "slots": (Slots, attribute),
    "attribute dict": (AttrDict, attribute),
    "frozen dict": (lambda x: FrozenDict(x=x), attribute),
    "mapping": (ReadOnly, entry),
    "sequence": (Row, first),
    "record": (Record, attribute),
    "namespace": (lambda x: types.SimpleNamespace(x=x), attribute),
    "named tuple": (lambda x: Pair(x, "cat"), attribute),
    "proxy": (lambda x: types.MappingProxyType({"x": x}), entry),
    "user dict": (lambda x: collections.UserDict(x=x), entry),
    "user list": (lambda x: collections.UserList([x]), first),
    "chain": (lambda x: collections.ChainMap({}, {"x": x}), entry),
    "default dict": (lambda x: collections.defaultdict(list, x=x), entry),
    "ordered dict": (lambda x: collections.OrderedDict(x=x), entry),
    "deque": (lambda x: collections.deque([x], 3), first),
    "set": (lambda x: {Plain(x)}, lambda obj: first(obj).x),
    "frozen set": (lambda x: frozenset([Record(Plain(x))]), lambda obj: first(obj).x.x),
    "result": (lambda x: torch.return_types.max((x, None)), first),
    **{
        f"{base.__name__} with an attribute": (with_attribute(base), attribute)
        for base in (list, tuple, dict, set, frozenset, collections.deque, collections.OrderedDict)
    },
}


@pytest.mark.parametrize("seed", range(200))
def test_any_nesting_is_moved(seed):
    draw = random.Random(seed)
    kinds = [list(HOLDERS.values())[seed % len(HOLDERS)], *draw.choices(list(HOLDERS.values()), k=seed % 4)]
    nest = x = torch.ones(2)
    for put, _ in kinds:
        nest = put(nest)

    def layers(obj):
        return [obj, *(obj := get(obj) for _, get in reversed(kinds))]

    moved, again, y = place([nest, nest, x], "meta")
    assert moved is again and layers(moved)[-1] is y and y.is_meta
    assert list(map(type, layers(moved))) == list(map(type, layers(nest)))
    assert layers(nest)[-1] is x

    model = nn.Module()
    model.nest, model.x = nest, x
    place(model, "meta")
    assert layers(model.nest)[-1] is model.x and model.x.is_meta


def test_a_copy_behaves_as_the_original():
    x = torch.ones(1)
    attrs, default, recent = place([AttrDict(x), collections.defaultdict(list, x=x), collections.deque([x], 3)], "meta")
    attrs["y"] = 1
    assert (attrs.y, default["y"], recent.maxlen) == (1, [], 3)


def test_cycles_are_kept():
    inner = [torch.ones(1)]
    node = Plain((inner,))
    inner += [node, node.x]
    moved = place(node.x, "meta")
    tensor, holder, outer = moved[0]
    assert tensor.is_meta and outer is moved is holder.x


def test_containers_are_always_copied_and_other_objects_only_for_a_tensor():
    model = nn.Linear(2, 2)
    batch = {"names": ["a"], "config": Plain([1]), "trainer": Plain(model), "call": len, "class": Plain}
    moved = place(batch, "meta")
    assert moved == batch and moved["names"] is not batch["names"]
    assert model.weight.is_meta


def test_an_array_of_objects_is_named():
    numpy = pytest.importorskip("numpy")
    array, numbers = numpy.empty((2, 2), dtype=object).T, numpy.ones(2)
    array[0, 1] = torch.ones(3)
    with pytest.warns(NotMovedWarning, match=r"to meta: obj\[0\]\[0\]\[1\] \(in a ndarray\)\. "):
        assert place([array, numbers], "meta")[1] is numbers


def test_a_module_moves_its_distributions_shared_buffers_and_optimizer():
    model, other = nn.Sequential(nn.BatchNorm1d(2), nn.BatchNorm1d(2)), nn.Linear(2, 2)
    model[1].running_mean = model[0].running_mean
    model.prior = prior = torch.distributions.Normal(torch.zeros(2), torch.ones(2))
    own = model[0].weight
    model.optimizer = torch.optim.Adam([own, other.weight])
    (own.sum() + other.weight.sum()).backward()
    model.optimizer.step()
    place(model, "meta")
    assert prior.loc.is_meta and model[1].running_mean is model[0].running_mean
    assert [state["exp_avg"].is_meta for state in model.optimizer.state.values()] == [True, False]


@pytest.mark.filterwarnings("ignore::FutureWarning", "ignore::DeprecationWarning")
@pytest.mark.parametrize("wrap", [nn.DataParallel, torch.compile, torch.jit.script, torch.fx.symbolic_trace])
def test_wrapped_modules_move_without_a_warning(wrap):
    assert all(weight.is_meta for weight in place(wrap(nn.Sequential(nn.Linear(2, 2))), "meta").parameters())


class Closing(Plain):
    def __del__(self):
        pass


class Forgetful(Plain):
    def to(self, device):
        return self


OUT_OF_REACH = {
    "closure": lambda x: lambda: x,
    "partial": lambda x: functools.partial(torch.add, x),
    "generator": lambda x: (item for item in [x]),
    "iterator": lambda x: iter([x]),
    "view": lambda x: {"x": x}.values(),
    "key": lambda x: {x: 1},
    "enum": lambda x: enum.Enum("Masks", {"A": Plain(x)}).A,
    "loader": lambda x: DataLoader(TensorDataset(x)),
    "on demand": lambda x: OnDemand(None),
    "weak": lambda x: weakref.WeakValueDictionary(x=x),
    "finalizer": Closing,
    "own method": Forgetful,
}


@pytest.mark.parametrize("hold", OUT_OF_REACH.values(), ids=OUT_OF_REACH)
def test_what_cannot_be_moved_is_named(hold):
    x = torch.ones(1)
    batch = {"x": torch.ones(1), "odd": hold(x)}
    with pytest.warns(NotMovedWarning, match=r"could not move .* to meta: .*obj\['odd'\]") as caught:
        assert place(batch, "meta")["x"].is_meta
    assert [warning.filename for warning in caught] == [__file__]
    place(batch, "cpu")  # where the tensor already is, so there is nothing to say
