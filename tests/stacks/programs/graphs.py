"""Replays of CUDA graphs give what eager mode does, and capture refuses what CUDA's does."""

import copy

import pytest
import torch
from torch import nn
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint


def captured(work, **options):
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, **options):
        result = work()
    return graph, result


def warm_up(work):
    side = torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        work()
    torch.cuda.current_stream().wait_stream(side)


def check_capture_computes_nothing():
    x = torch.ones(3, device="cuda")
    graph, y = captured(lambda: x.add_(1) * 2)
    assert x.tolist() == [1, 1, 1] and y.isnan().all()
    graph.replay()
    graph.replay()
    assert x.tolist() == [3, 3, 3] and y.tolist() == [6, 6, 6]


def check_an_operator_that_does_not_declare_its_writes():
    """FSDP's copy into its all-gather buffer is one."""
    library = torch.library.Library("undeclared", "DEF")
    library.define("fill(Tensor source, Tensor target) -> ()")
    library.impl("fill", lambda source, target: (target.copy_(source), None)[1], "CUDA")
    source, target = torch.ones(2, device="cuda"), torch.zeros(2, device="cuda")
    graph, _ = captured(lambda: torch.ops.undeclared.fill(source, target))
    assert target.tolist() == [0, 0]
    source.fill_(3)
    graph.replay()
    assert target.tolist() == [3, 3]


def check_host_values_are_fixed_but_pinned_memory_is_read():
    scale, pinned, back = torch.tensor(2.0), torch.ones(2).pin_memory(), torch.zeros(2).pin_memory()
    graph, _ = captured(lambda: back.copy_(pinned.cuda(non_blocking=True) * scale, non_blocking=True))
    assert back.tolist() == [0, 0]
    scale.fill_(100)
    pinned.fill_(3)
    graph.replay()
    torch.cuda.synchronize()
    assert back.tolist() == [6, 6]


class Watching(TorchDispatchMode):
    """Under any mode, as under capture, a few composite operators take a path that rounds differently."""

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        return op(*args, **(kwargs or {}))


class Network(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.norm, self.recurrent = nn.Conv1d(4, 4, 1), nn.BatchNorm1d(4), nn.GRU(8, 8)
        self.block = nn.TransformerEncoderLayer(8, 1, 8, dropout=0.3)

    def forward(self, x):
        return checkpoint(self.block, self.recurrent(self.norm(self.conv(x)))[0], use_reentrant=False)


def train_both_ways(dtype, **options):
    start, batches = Network().cuda(), torch.randn(4, 2, 4, 8, device="cuda")
    states = []
    for graphed in (False, True):
        torch.manual_seed(1)
        model, x = copy.deepcopy(start), batches[0].clone()
        model.recurrent.flatten_parameters()
        optimizer = torch.optim.AdamW(model.parameters(), lr=0.01, eps=1e-2, capturable=True, **options)

        def step(model=model, optimizer=optimizer, x=x):
            optimizer.zero_grad()
            with torch.autocast("cuda", dtype, enabled=dtype is not None, cache_enabled=False):
                loss = model(x).sin().mean()
            loss.backward()
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()

        warm_up(step)
        take_step = captured(step)[0].replay if graphed else step
        for batch in batches[1:]:
            x.copy_(batch)
            with Watching():
                take_step()
        states.append((model.state_dict(), torch.cuda.get_rng_state()))
    assert_close(*states, rtol=0, atol=0)


def check_training_with_dropout_and_optimizer():
    train_both_ways(None)
    train_both_ways(torch.bfloat16, fused=True)


def check_own_generator():
    generator = torch.Generator("cuda").manual_seed(3)
    graph = torch.cuda.CUDAGraph()
    graph.register_generator_state(generator)
    with torch.cuda.graph(graph):
        noise = torch.randn(4, device="cuda", generator=generator)
    eager = torch.Generator("cuda").manual_seed(3)
    for _ in range(2):
        graph.replay()
        assert_close(noise, torch.randn(4, device="cuda", generator=eager))


def check_graphed_callables():
    eager = nn.Sequential(nn.Linear(4, 4), nn.LayerNorm(4), nn.GELU()).cuda()
    sample = torch.zeros(2, 4, device="cuda", requires_grad=True)
    graphed = torch.cuda.make_graphed_callables(copy.deepcopy(eager), (sample,))
    for x in torch.randn(2, 2, 4, device="cuda"):
        for model in (eager, graphed):
            model.zero_grad()
            model(x.clone().requires_grad_()).square().sum().backward()
        assert_close([p.grad for p in graphed.parameters()], [p.grad for p in eager.parameters()])


@torch.inference_mode()
def check_graphs_that_share_a_pool():
    logits = torch.tensor([0.0, 90.0], device="cuda")
    first, odds = captured(lambda: logits.softmax(0).contiguous(), pool=torch.cuda.graph_pool_handle())
    second, doubled = captured(lambda: torch.bernoulli(odds) * 2, pool=first.pool())
    logits.neg_()
    first.replay()
    second.replay()
    assert doubled.tolist() == [2, 0]
    with torch.cuda.use_mem_pool(torch.cuda.MemPool()):
        assert torch.ones(2, device="cuda").sum() == 2


def check_forked_stream():
    x, side = torch.ones(2, device="cuda"), torch.cuda.Stream()

    def work():
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            branch = x * 3
        torch.cuda.current_stream().wait_stream(side)
        return branch + x

    graph, y = captured(work)
    x.fill_(2)
    graph.replay()
    assert y.tolist() == [8, 8]


def check_temporaries_are_freed():
    x = torch.zeros(1 << 18, device="cuda")

    def chain(y=x):
        for _ in range(20):
            y = y + 1
        return y

    before = torch.cuda.memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    graph, y = captured(chain)
    graph.replay()
    assert y[0] == 20 and torch.cuda.max_memory_allocated() - before <= 4 * x.nbytes


def check_accelerator_graph():
    x, graph = torch.ones(1, device="cuda"), torch.accelerator.Graph()
    with torch.cuda.stream(torch.cuda.Stream()), graph:
        x += 1
    graph.replay()
    assert x.item() == 2


def check_work_on_another_gpu_is_not_captured():
    x = torch.ones(1, device="cuda:1")
    with pytest.warns(UserWarning, match="CUDA Graph is empty"):
        graph, _ = captured(lambda: x.add_(1))
    graph.replay()
    assert x.item() == 2


def check_refusals():
    x = torch.ones(2, device="cuda")
    for work in (x.sum().item, x.nonzero, lambda: x[x > 0]):
        with pytest.raises(
            getattr(torch, "AcceleratorError", RuntimeError), match="previous error during capture"
        ) as raised:
            captured(work)
        assert "not permitted when stream is capturing" in str(raised.value.__context__)
        torch.cuda.set_stream(torch.cuda.default_stream())
    for work in (torch.cuda.synchronize, lambda: torch.tensor([1.0], device="cuda")):
        with pytest.raises(RuntimeError, match="captur"):
            captured(lambda work=work: (x + 1, work()))
        torch.cuda.set_stream(torch.cuda.default_stream())
    for work in (x.cpu, torch.ones(2).cuda):
        with pytest.raises(RuntimeError, match="unless the CPU tensor is pinned"):
            captured(lambda work=work: (x + 1, work()))
    with pytest.raises(RuntimeError, match="non-default stream"):
        torch.cuda.CUDAGraph().capture_begin()
    with pytest.raises(RuntimeError, match=r"without a preceding successful capture|before calling instantiate"):
        torch.cuda.CUDAGraph().replay()
    weight = nn.Parameter(x)
    weight.grad = x.clone()
    with pytest.raises(RuntimeError, match="capturable"):
        captured(lambda: (x + 1, torch.optim.Adam([weight]).step()))
    assert not torch.cuda.is_current_stream_capturing() and x.sum().item() == 2


for name, check in list(globals().items()):
    if name.startswith("check_"):
        check()
print("finished")
