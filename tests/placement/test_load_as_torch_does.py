"""`load_state_dict` on a model without wrappers gives the right values for these tests."""

import copy
import io
import random
from collections import OrderedDict

import pytest
import torch
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.nn.utils import parametrizations
from torch.optim.swa_utils import AveragedModel

from drygpu import load_state
from drygpu.placement import CheckpointMismatch

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning", "ignore::DeprecationWarning")


class Scale(nn.Module):
    def __init__(self, name="scale", module=None):
        super().__init__()
        self.register_parameter(name, nn.Parameter(torch.rand(2) + 1))
        self.module = module


class LogScale(Scale):
    _version = 2

    def _load_from_state_dict(self, state, prefix, metadata, *rest):
        if metadata.get("version", 1) < 2:
            state[prefix + "scale"] = state[prefix + "scale"].log()
        super()._load_from_state_dict(state, prefix, metadata, *rest)


class Counting(nn.Module):
    def __init__(self):
        super().__init__()
        self.counts = {"seen": random.random()}
        self.generator = torch.Generator().manual_seed(random.randrange(1000))

    def get_extra_state(self):
        return {"counts": self.counts, "generator": self.generator.get_state()}

    def set_extra_state(self, state):
        self.counts.update(state["counts"])
        self.generator.set_state(state["generator"])


class Growing(nn.Module):
    def __init__(self, size=1):
        super().__init__()
        self.register_buffer("table", torch.rand(size))

    def _load_from_state_dict(self, state, prefix, *rest):
        self.table.resize_(state[prefix + "table"].shape)
        super()._load_from_state_dict(state, prefix, *rest)


def linear():
    return nn.Linear(2, 2)


def renaming(old="gamma"):
    def rename(module, state, prefix, *rest):
        if prefix + old in state:
            state[prefix + "scale"] = state.pop(prefix + old)

    model = Scale()
    model.register_load_state_dict_pre_hook(rename)
    return model


def doubling(model=None):
    def double(module, keys):
        next(module.parameters()).data.mul_(2)

    model = linear() if model is None else model
    model.register_load_state_dict_post_hook(double)
    return model


def tied():
    model = nn.Sequential(linear(), linear())
    model[1].weight = model[0].weight
    return model


def old_batch_norm():
    model = nn.BatchNorm1d(2)
    model._version, model.num_batches_tracked = 1, None
    return model


# What was saved, and what it is loaded into.
LAYERS = {
    "plain": (linear, linear),
    "old version": (Scale, LogScale),
    "new version": (LogScale, LogScale),
    "child named module": (lambda: LogScale(module=Scale()), lambda: LogScale(module=LogScale())),
    "pre hook": (lambda: Scale("gamma"), renaming),
    "post hook": (linear, doubling),
    "extra state": (Counting, Counting),
    "resized": (lambda: Growing(5), Growing),
    "batch norm": (old_batch_norm, lambda: nn.BatchNorm1d(2)),
    "weight norm": (
        lambda: nn.utils.weight_norm(nn.Linear(2, 2, bias=False)),
        lambda: parametrizations.weight_norm(nn.Linear(2, 2, bias=False)),
    ),
    "spectral norm": (lambda: nn.utils.spectral_norm(linear()),) * 2,
    "lazy": (linear, lambda: nn.LazyLinear(2)),
    "tied": (lambda: nn.Sequential(linear(), linear()), tied),
}
WRAPPERS = [nn.DataParallel, checkpoint_wrapper, lambda model: torch.compile(model, backend="eager")]


def values(model):
    state = model.state_dict()
    return ["lazy" if nn.parameter.is_lazy(value) else copy.deepcopy(value) for value in state.values()]


def assert_same(one, other):
    for a, b in zip(one, other, strict=True):
        if isinstance(a, str):
            assert a == b
        else:
            torch.testing.assert_close(a, b, rtol=0, atol=0)


def build(names, side, seed, wrap=lambda model: model):
    torch.manual_seed(seed)
    random.seed(seed)
    layers = [wrap(LAYERS[name][side]()) for name in names]
    return layers[0] if len(layers) == 1 else wrap(nn.Sequential(*layers))


@pytest.mark.parametrize("seed", range(80))
def test_wrappers_and_outer_dicts_do_not_change_the_result(seed):
    draw = random.Random(seed)
    names = draw.choices(list(LAYERS), k=draw.choice([1, 1, 2, 4]))

    def wrap(model):
        for wrapper in draw.sample(WRAPPERS, draw.choice([0, 0, 1, 2])):
            model = wrapper(model)
        return model

    expected = build(names, 1, seed=1)
    expected.load_state_dict(build(names, 0, seed=0).state_dict())
    state = build(names, 0, 0, wrap).state_dict()
    model = build(names, 1, 1, wrap)

    before, tensors = values(model), list(model.parameters())
    broken = copy.deepcopy(state)
    broken[f"{next(iter(state))}_surplus"] = torch.ones(1)
    with pytest.raises(CheckpointMismatch, match=r"1 not in the model: \S+_surplus$"):
        load_state(model, broken)
    assert_same(values(model), before)
    assert all(a is b for a, b in zip(model.parameters(), tensors, strict=True))

    file = io.BytesIO()
    torch.save(draw.choice([state, {"epoch": 1, "best": state}, {"run": {"nets": [state]}}]), file)
    file.seek(0)
    assert_same(values(load_state(model, file)), values(expected))


def test_weights_without_metadata_count_as_the_oldest_version():
    state = dict(LogScale().state_dict())
    assert torch.equal(load_state(LogScale(), state).scale, state["scale"].log())


def test_a_layer_keeps_its_version_when_the_wrapper_was_inside_it():
    source = LogScale(module=nn.DataParallel(LogScale()))
    assert_same(values(load_state(LogScale(module=LogScale()), source.state_dict())), values(source))


def test_hooks_on_a_wrapper_run():
    source = linear()
    model = load_state(doubling(nn.DataParallel(linear())), source.state_dict())
    assert torch.equal(model.module.weight, 2 * source.weight)


def test_a_wrapper_with_state_of_its_own_is_loaded():
    def wrapped():
        model = nn.DataParallel(linear())
        model.register_buffer("scale", torch.rand(1))
        return model

    source = wrapped()
    assert_same(values(load_state(wrapped(), source.state_dict())), values(source))
    assert_same(values(load_state(wrapped(), source.module.state_dict()).module), values(source.module))


def test_a_hook_may_expect_a_key_that_looks_wrapped():
    scale = torch.rand(2)
    assert torch.equal(load_state(renaming("module.gamma"), {"module.gamma": scale}).scale, scale)


def test_an_override_may_expect_the_whole_checkpoint():
    class Model(nn.Linear):
        def load_state_dict(self, checkpoint):
            super().load_state_dict(checkpoint["model"])
            self.epoch = checkpoint["epoch"]

    assert load_state(Model(2, 2), {"epoch": 3, "model": linear().state_dict()}).epoch == 3


def test_an_override_may_allow_missing_keys_but_must_load_something():
    class Model(nn.Linear):
        def load_state_dict(self, state):
            return super().load_state_dict(state, strict=False)

    assert load_state(nn.DataParallel(Model(2, 2)), {"bias": torch.ones(2)}).module.bias.tolist() == [1, 1]
    for state in {"other": torch.ones(2)}, {"model": {"bias": torch.ones(3)}}:
        with pytest.raises(CheckpointMismatch):
            load_state(Model(2, 2), state)


def test_an_error_in_a_hook_is_passed_on_and_undone():
    def refuse(module, keys):
        module.is_loaded = True
        raise ValueError("wrong vocabulary")

    model = linear()
    model.register_load_state_dict_post_hook(refuse)
    before = values(model)
    with pytest.raises(ValueError, match="wrong vocabulary"):
        load_state(model, linear().state_dict())
    assert_same(values(model), before)
    assert not hasattr(model, "is_loaded")


def with_sparse_buffer():
    model = linear()
    model.register_buffer("links", torch.rand(2, 2).to_sparse())
    model.rows = torch.ones(1).expand(3)
    return model


@pytest.mark.parametrize("make", [with_sparse_buffer, lambda: torch.jit.script(linear())], ids=["sparse", "scripted"])
def test_unusual_models_are_loaded_and_restored(make):
    source, model = make(), make()
    before = values(model)
    with pytest.raises(CheckpointMismatch):
        load_state(model, {**source.state_dict(), "surplus": torch.ones(1)})
    assert_same(values(model), before)
    assert_same(values(load_state(model, source.state_dict())), values(source))


@pytest.mark.filterwarnings("ignore:.*meta")
@pytest.mark.parametrize("saved, loaded", [("meta", "cpu"), ("cpu", "meta"), ("meta", "meta")])
def test_the_meta_device_is_refused(saved, loaded):
    with pytest.raises(CheckpointMismatch, match="meta"):
        load_state(linear().to(loaded), linear().to(saved).state_dict())


def test_weights_that_plainly_fit_need_no_backup(monkeypatch):
    monkeypatch.delattr("drygpu.placement.checkpoints.restored_on_error")
    load_state(net(), nn.DataParallel(net()).state_dict())


def net():
    return nn.Sequential(nn.Linear(2, 3), nn.BatchNorm1d(3), nn.Linear(3, 1))


RIVALS = {
    "same keys": lambda: net().state_dict(),
    "prefix": lambda: net().state_dict(prefix="model.backbone."),
    "prefix without a dot": lambda: net().state_dict(prefix="ema_"),
    "two prefixes": lambda: {**net().state_dict(prefix="student."), **net().state_dict(prefix="teacher.")},
    "averaged": lambda: AveragedModel(net()).state_dict(),
    "nested": lambda: {"decay": 0.9, "state": {"weights": net().state_dict()}},
    "in a list": lambda: [net().state_dict()],
    "parameter list": lambda: {"shadow_params": list(net().parameters())},
    "other names": lambda: {name.replace(".", ""): value for name, value in net().named_parameters()},
    "module": net,
}


@pytest.mark.parametrize("rival", RIVALS.values(), ids=RIVALS)
@pytest.mark.parametrize("names", [("model", "ema"), ("ema", "state_dict"), ("a", "b")])
def test_a_second_set_of_weights_is_never_passed_over(rival, names):
    with pytest.raises(CheckpointMismatch, match="several sets of weights"):
        load_state(net(), {names[0]: net().state_dict(), names[1]: rival()})


@pytest.mark.parametrize("prefixes", [("", "ema."), ("", "module."), ("module.", "_orig_mod."), ("model.", "ema.")])
def test_two_sets_of_weights_in_one_dict_are_refused(prefixes):
    with pytest.raises(CheckpointMismatch):
        load_state(net(), OrderedDict(item for prefix in prefixes for item in net().state_dict(prefix=prefix).items()))


def test_an_average_is_not_preferred_to_a_model_in_an_older_form():
    with pytest.raises(CheckpointMismatch, match="several sets of weights: model, ema"):
        load_state(Scale(), {"model": {"gamma": torch.ones(1, 2)}, "ema": Scale().state_dict()})


@pytest.mark.parametrize("make", [net, linear, Scale])
def test_the_rest_of_a_training_checkpoint_is_no_rival(make):
    source = make()
    optimizer = torch.optim.Adam(source.parameters())
    sum(weight.sum() for weight in source.parameters()).backward()
    optimizer.step()
    checkpoint = {
        "model": source.state_dict(),
        "optimizers": [optimizer.state_dict()],
        "critic": nn.ModuleDict({"head": nn.Linear(7, 5)}).state_dict(),
        "rng": torch.get_rng_state(),
        "loss": torch.tensor(0.5),
        "config": {"scale": 2, "weight": 0.1},
    }
    assert_same(values(load_state(make(), checkpoint)), values(source))
