"""The hooks through which every observer hears of a backward pass and of an optimizer's step."""

import pytest
import torch
from torch.optim import optimizer as optimizers

from drygpu.machine import backward, optimizer_step
from drygpu.protocol import records


@pytest.fixture
def heard(monkeypatch):
    heard = []
    for name, announcement in {
        "backward": backward.before,
        "gradients": backward.after,
        "step": optimizer_step.before,
        "closure": optimizer_step.after_closure,
        "stepped": optimizer_step.after,
    }.items():
        monkeypatch.setattr(announcement, "listeners", [lambda *arguments, name=name: heard.append(name)])
    return heard


@pytest.fixture
def weight():
    return torch.ones(2, device="cuda", requires_grad=True)


def test_torch_has_one_hook_of_drygpus_on_each_side_of_a_step():
    for hooks in (optimizers._global_optimizer_pre_hooks, optimizers._global_optimizer_post_hooks):
        assert [hook.__module__ for hook in hooks.values()] == [optimizer_step.__name__]


@pytest.mark.parametrize("by_name", [False, True])
def test_a_closure_is_announced_inside_its_step_and_keeps_its_result(heard, weight, by_name):
    def closure():
        weight.sum().backward()
        return "loss"

    step = torch.optim.SGD([weight], lr=0.5).step
    assert (step(closure=closure) if by_name else step(closure)) == "loss"
    assert heard == ["step", "backward", "gradients", "closure", "stepped"]
    assert weight.tolist() == [0.5, 0.5]


def test_a_pass_is_announced_once_under_a_function_mode_and_grad_is_not(heard, weight):
    with torch.device("cuda"):
        torch.autograd.grad(weight.sum(), weight)
        torch.autograd.backward(weight.sum())
    assert heard == ["backward", "gradients"]


def test_a_step_knows_whether_another_has_called_it(weight, monkeypatch):
    class Wrapping(torch.optim.SGD):
        def step(self):
            inner.step()

    nested, inner = [], torch.optim.SGD([weight])
    monkeypatch.setattr(optimizer_step.after, "listeners", [lambda each: nested.append(optimizer_step.is_nested())])
    Wrapping([weight]).step()
    assert nested == [True, False]


def test_a_failing_listener_is_a_fault_that_stops_neither_the_step_nor_the_others(heard, weight, monkeypatch):
    monkeypatch.setattr(records, "write_fault", heard.append)
    optimizer_step.before.listeners.insert(0, lambda optimizer, closure: 1 / 0)
    torch.optim.SGD([weight]).step()
    assert heard == ["observing the start of an optimizer's step", "step", "stepped"]
