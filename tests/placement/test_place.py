"""The meta device stands in for a GPU here; test_on_gpus.py uses virtual ones."""

import collections
import dataclasses

import pytest
import torch
from torch import nn

from drygpu import place

Pair = collections.namedtuple("Pair", "x label")


@dataclasses.dataclass(frozen=True)
class Sample:
    x: torch.Tensor
    name: str


class Untidy(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("table", torch.ones(2))
        self.alias = self.table
        self.window = torch.ones(3)
        self.heads = {"a": [nn.Linear(2, 2)], "b": (nn.Linear(2, 2), torch.ones(1))}
        self.heads["a"][0].extra = torch.ones(1)
        self.cycle = [self]


def test_a_module_moves_with_what_to_misses():
    model = nn.Sequential(Untidy())
    inner, keys = model[0], list(model.state_dict())
    heads = inner.heads
    assert place(model, "meta") is model
    moved = [inner.window, heads["a"][0].weight, heads["a"][0].extra, heads["b"][0].bias, heads["b"][1]]
    assert all(tensor.is_meta for tensor in moved)
    assert inner.alias is inner.table
    assert inner.heads is heads
    assert list(model.state_dict()) == keys


def test_a_batch_is_copied_and_keeps_its_types():
    x = torch.ones(2)
    batch = collections.OrderedDict(
        pair=Pair(x, "cat"), sample=Sample(x, "dog"), rest=[collections.UserDict(y=x), None, "text", 3]
    )
    moved = place(batch, "meta")
    assert type(moved) is collections.OrderedDict
    assert moved["pair"].x.is_meta and moved["pair"].label == "cat"
    assert moved["sample"].x is moved["pair"].x is moved["rest"][0]["y"]
    assert moved["rest"][1:] == [None, "text", 3]
    assert batch["pair"].x is batch["sample"].x is batch["rest"][0]["y"] is x


def test_a_packed_sequence_keeps_its_sizes_on_the_cpu():
    moved = place([nn.utils.rnn.pack_sequence([torch.ones(2, 1), torch.ones(1, 1)])], "meta")[0]
    assert moved.data.is_meta
    assert moved.batch_sizes.tolist() == [2, 1]


def test_an_optimizer_moves_its_state_but_not_its_step_count():
    model = nn.Linear(2, 2)
    optimizer = torch.optim.Adam(model.parameters())
    model(torch.ones(2)).sum().backward()
    optimizer.step()
    state = place(optimizer, "meta").state[model.weight]
    assert state["exp_avg"].is_meta
    assert state["step"].item() == 1


@pytest.mark.parametrize("device", [None, torch.float16, True])
def test_what_is_not_a_device_is_refused(device):
    with pytest.raises(TypeError, match="needs a device"):
        place(torch.ones(1), device)
