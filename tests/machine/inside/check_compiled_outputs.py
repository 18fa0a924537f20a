"""Which outputs of mode="reduce-overhead" a later call overwrites."""

import pytest
import torch
from torch import nn

OVERWRITTEN = "output of CUDAGraphs that has been overwritten"


def fast(function):
    return torch.compile(function, mode="reduce-overhead")


@pytest.fixture
def x():
    return torch.ones(2, 4, device="cuda")


def test_early_outputs_raise_and_later_ones_warn(x, findings):
    double = fast(lambda x: (x * 2, x[0]))
    (first, of_input), (second, _), (third, _) = double(x), double(x), double(x)
    for stale in (first, first[0], second):
        with pytest.raises(RuntimeError, match=OVERWRITTEN):
            stale.sum()
    assert (third.sum().item(), of_input.sum().item(), findings) == (16, 4, [])
    double(x)
    third.sum()
    line = test_early_outputs_raise_and_later_ones_warn.__code__.co_firstlineno + 2
    assert [(each.kind, each.cause.line) for each in findings] == [("cuda-graph-output-overwritten", line)]


def test_a_step_lasts_until_its_backward_pass(x, findings):
    model = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4)).cuda()
    compiled = fast(model)
    for _ in range(3):
        model.zero_grad()
        (compiled(x) + compiled(x)).sum().backward()
        model[0].weight.grad.sum()
    assert findings == []


def test_accumulated_gradients_need_memory_of_their_own(x):
    weight = nn.Parameter(x.clone())
    loss = fast(lambda x: (weight * x).sin().sum())
    loss(x).backward()
    with pytest.raises(RuntimeError, match="gradient tensor " + OVERWRITTEN):
        loss(x).backward()
    weight.grad = torch.zeros_like(weight)
    for _ in range(2):
        loss(x).backward()
    torch.testing.assert_close(weight.grad, 2 * x.cos())


@pytest.mark.parametrize("function", [lambda x: x.add_(0) * 2, lambda x: x.to("cuda:1") * 2], ids=["writes", "moves"])
def test_a_graph_that_inductor_does_not_capture_keeps_its_outputs(x, function):
    compiled = fast(function)
    assert torch.cat([compiled(x), compiled(x)]).sum().item() == 32


def test_a_marked_step_spans_several_calls(x, monkeypatch):
    monkeypatch.setattr("torch._inductor.cudagraph_trees.MarkStepBox.mark_step_counter", 0)
    triple = fast(lambda x: x * 3)
    torch.compiler.cudagraph_mark_step_begin()
    assert triple(triple(x)).sum().item() == 72
