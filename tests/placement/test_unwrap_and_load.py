import copy
import pickle
from fractions import Fraction

import pytest
import torch
from torch import nn

from drygpu import load_state, unwrap
from drygpu.placement import CheckpointMismatch


class Holder(nn.Module):
    def __init__(self, module):
        super().__init__()
        self.module = module


class DistributedDataParallel(Holder):
    """Shaped like apex's."""


class AveragingParallel(Holder):
    pass


def net(width=3):
    return nn.Sequential(nn.Linear(2, width), nn.BatchNorm1d(width), nn.Linear(width, 1))


def same(one, other):
    pairs = zip(one.state_dict().values(), other.state_dict().values(), strict=True)
    return all(torch.equal(a, b) for a, b in pairs)


WRAPPERS = {
    "plain": lambda model: model,
    "parallel": nn.DataParallel,
    "nested": lambda model: torch.compile(AveragingParallel(DistributedDataParallel(model)), backend="eager"),
}


@pytest.mark.parametrize("wrap", WRAPPERS.values(), ids=WRAPPERS)
def test_unwrap_stops_at_a_model_that_merely_has_a_child_named_module(wrap):
    model = Holder(net())
    assert unwrap(wrap(model)) is model


@pytest.mark.parametrize("saved_with", WRAPPERS.values(), ids=WRAPPERS)
@pytest.mark.parametrize("loaded_with", WRAPPERS.values(), ids=WRAPPERS)
def test_either_side_may_be_wrapped(saved_with, loaded_with, tmp_path):
    source, target = net(), net()
    torch.save({"epoch": 3, "ema_free": saved_with(source).state_dict()}, tmp_path / "last.pt")
    model = loaded_with(target)
    assert load_state(model, tmp_path / "last.pt") is model
    assert same(source, target)


def test_a_wrapper_deep_inside_is_seen_through():
    source, target = nn.Sequential(nn.DataParallel(net())), nn.Sequential(net())
    assert same(source, load_state(target, source.state_dict()))


def test_a_real_child_named_module_is_not_confused_with_its_parent():
    def twins():
        model = Holder(nn.Linear(2, 2, bias=False))
        model.weight = nn.Parameter(torch.randn(2, 2))
        return model

    source = twins()
    assert same(source, load_state(twins(), nn.DataParallel(source).state_dict()))


def test_a_mismatch_is_short_and_changes_nothing():
    model = net()
    before = copy.deepcopy(model)
    state = {**net(width=5).state_dict(), "extra": torch.ones(1), "0.bias": torch.ones(3)}
    del state["2.bias"]
    with pytest.raises(CheckpointMismatch) as error:
        load_state(model, state)
    assert str(error.value).splitlines()[:3] == [
        "The checkpoint does not fit Sequential, so nothing was loaded.",
        "  1 missing from the checkpoint: 2.bias",
        "  1 not in the model: extra",
    ]
    assert "6 of another shape: 0.weight ([5, 2] in the checkpoint, [3, 2] in the model)" in str(error.value)
    assert same(model, before)


def test_two_sets_of_weights_are_not_chosen_between():
    with pytest.raises(CheckpointMismatch, match="several sets of weights: model, ema"):
        load_state(net(), {"model": net().state_dict(), "ema": net().state_dict()})


def test_only_weights_are_unpickled(tmp_path):
    torch.save({"model": net().state_dict(), "share": Fraction(1, 3)}, tmp_path / "last.pt")
    with pytest.raises(pickle.UnpicklingError):
        load_state(net(), tmp_path / "last.pt")
