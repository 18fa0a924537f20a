"""Hooks and custom Functions run on their GPU's thread. A backward pass without any stays on the caller's."""

import threading
import traceback

import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

from drygpu.machine import core


def leaf():
    return torch.ones(2, device="cuda:1", requires_grad=True)


def thread_of_backward(loss, monkeypatch):
    """As the core sees it, which the program cannot: adding to a `spoiled` leaf's gradient fails in a kernel."""
    threads = []
    monkeypatch.setattr(core, "error_listeners", [lambda error: threads.append(threading.get_ident())])
    with pytest.raises(RuntimeError, match="single memory location") as raised:
        loss.backward()
    assert not [frame for frame in traceback.extract_tb(raised.tb) if "machine/backward" in frame.filename]
    return threads[0]


def spoiled():
    x = leaf()
    x.grad = torch.zeros(1, device=x.device).expand(2)
    return x


# These come first: once saved tensors have had hooks, every pass of the process is handed off.
@pytest.mark.parametrize(("device", "stays"), [("cuda:1", True), ("cpu", True), ("cuda:0", False)])
def test_only_a_plain_graph_on_one_gpu_stays_on_the_callers_thread(device, stays, monkeypatch):
    loss = spoiled().sin().to(device).sum()
    assert (thread_of_backward(loss, monkeypatch) == threading.get_ident()) == stays
    assert torch.autograd.is_multithreading_enabled()
    assert torch.cuda.current_device() == 0
    assert core.origin(torch.ones(1, device="cuda")) is not None


def test_the_programs_own_choice_of_one_thread_stands():
    with torch.autograd.set_multithreading_enabled(False):
        leaf().sum().backward()
        assert not torch.autograd.is_multithreading_enabled()


def function(x, look):
    class Looks(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return x.clone()

        @staticmethod
        def backward(ctx, grad):
            look()
            return grad

    return Looks.apply(x)


def hooked(register):
    def build(x, look):
        y = x * 2
        register(x, y)(lambda *_: look())
        return y

    return build


def module_hook(x, look):
    module = nn.Tanh()
    module.register_full_backward_hook(lambda *_: look())
    return module(x)


def subclass(x, look):
    class Looks(torch.Tensor):
        __torch_function__ = torch._C._disabled_torch_function_impl

        @classmethod
        def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
            if func is torch.ops.aten.cos.default:
                look()
            return super().__torch_dispatch__(func, types, args, kwargs)

    return torch.Tensor._make_subclass(Looks, x.detach(), True).sin()


def checkpointed(x, look):
    def block(x):
        if torch._C._current_graph_task_id() >= 0:
            look()
        return x.sin().sin()

    return checkpoint(block, x, use_reentrant=False)


WATCHERS = {
    "a Function": function,
    "a leaf's hook": hooked(lambda x, y: x.register_hook),
    "a leaf's hook after accumulation": hooked(lambda x, y: x.register_post_accumulate_grad_hook),
    "a result's hook": hooked(lambda x, y: y.register_hook),
    "a node's hook": hooked(lambda x, y: y.grad_fn.register_hook),
    "a node's pre-hook": hooked(lambda x, y: y.grad_fn.register_prehook),
    "a module's hook": module_hook,
    "a tensor subclass": subclass,
    "a checkpoint": checkpointed,
}


def test_a_dispatch_mode_sees_the_gpus_thread():
    threads = set()

    class Looks(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            if func is torch.ops.aten.cos.default:
                threads.add(threading.get_ident())
            return func(*args, **kwargs or {})

    loss = leaf().sin().sum()
    with Looks():
        loss.backward()
    assert threads and threading.get_ident() not in threads


@pytest.mark.parametrize("name", WATCHERS)
def test_the_gpus_thread_is_seen_by(name):
    own, seen = threading.local(), []
    own.value = "the caller's"

    def look():
        seen.append((getattr(own, "value", None), torch.cuda.current_device()))

    (WATCHERS[name](leaf(), look) + 1).sum().backward()
    assert seen == [(None, 1)]
