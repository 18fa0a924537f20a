"""Races are reported every time, and ordered work never is."""

import pytest
import torch
from torch import cuda


def kinds(findings):
    return [finding.kind for finding in findings]


ORDERINGS = {
    "wait_stream": lambda side: side.wait_stream(cuda.current_stream()),
    "event": lambda side: side.wait_event(cuda.current_stream().record_event()),
    "neutral stream": lambda side: torch.Stream.wait_stream(side, torch.accelerator.current_stream()),
    "synchronize": lambda side: cuda.synchronize(),
    "item": lambda side: torch.ones(1, device="cuda").item(),
    "query": lambda side: cuda.current_stream().record_event().query(),
}


@pytest.mark.parametrize("order", ORDERINGS.values(), ids=ORDERINGS)
def test_ordered_streams_are_quiet(order, findings):
    side, x = cuda.Stream(), torch.ones(4, device="cuda")
    order(side)
    with cuda.stream(side):
        assert x.add_(1).sum().item() == 8
    assert not findings


def test_a_wait_covers_only_earlier_work(findings):
    side = cuda.Stream()
    side.wait_stream(cuda.current_stream())
    x = torch.ones(4, device="cuda")
    with cuda.stream(side):
        x.sum()
    (race,) = findings
    assert (race.kind, race.cause.line - race.related[0].line) == ("stream-race", 2)


def test_overwriting_what_another_stream_reads(findings):
    side, x = cuda.Stream(), torch.ones(4, device="cuda")
    side.wait_stream(cuda.current_stream())
    with cuda.stream(side):
        x.sum()
    assert not findings
    x.zero_()
    assert kinds(findings) == ["stream-race"]


@pytest.mark.parametrize("dim", [0, 1])
def test_streams_may_own_parts_of_one_buffer(dim, findings):
    buffer = torch.empty(4, 4, device="cuda")
    for part in buffer.chunk(2, dim):
        with cuda.stream(cuda.Stream()):
            part.fill_(1)
    assert not findings


def test_autograd_and_copies_between_gpus_order_themselves(findings):
    x = torch.ones(4, device="cuda", requires_grad=True)
    side = cuda.Stream()
    side.wait_stream(cuda.current_stream())
    with cuda.stream(side):
        y = (x * 2).cuda(1)
    y.square().sum().backward()
    assert x.grad.tolist() == [8] * 4
    assert not findings


READS = [torch.Tensor.tolist, torch.Tensor.numpy, torch.Tensor.clone, torch.sum, lambda x: x[1].item()]


@pytest.mark.parametrize("read", READS)
@pytest.mark.parametrize("waits", [False, True])
def test_non_blocking_copy_to_the_host(read, waits, findings):
    host = torch.ones(4, device="cuda").to("cpu", non_blocking=True).detach().view(4)
    assert host.is_pinned() and not findings
    if waits:
        cuda.current_stream().synchronize()
    read(host)
    assert kinds(findings) == ([] if waits else ["unsynchronized-copy"])


def test_a_copy_back_to_the_gpu_is_ordered_by_the_stream(findings):
    host = torch.ones(4, device="cuda").to("cpu", non_blocking=True)
    assert host.cuda(non_blocking=True).sum().item() == 4
    assert not findings


def prefetch(safeguard, load=lambda: torch.ones(64).pin_memory().cuda(non_blocking=True)):
    side, weight = cuda.Stream(), torch.ones(64, device="cuda", requires_grad=True)
    for _ in range(3):
        with cuda.stream(side):
            batch = load()
        cuda.current_stream().wait_stream(side)
        loss = (batch * weight).sum()
        loss.backward()
        safeguard(batch, loss, side)


SAFEGUARDS = {
    "record_stream": lambda batch, loss, side: batch[1:].record_stream(cuda.current_stream()),
    "the side stream waits": lambda batch, loss, side: side.wait_stream(cuda.current_stream()),
    "the host waits": lambda batch, loss, side: loss.item(),
    "the batch is kept": lambda batch, loss, side: vars(side).setdefault("kept", []).append(batch),
}


@pytest.mark.parametrize("safeguard", SAFEGUARDS.values(), ids=SAFEGUARDS)
def test_memory_that_is_not_reused_too_early(safeguard, findings):
    prefetch(safeguard)
    assert not findings


@pytest.mark.parametrize("mistake", [lambda *unused: None, lambda batch, loss, side: batch.record_stream(side)])
def test_memory_reused_for_want_of_record_stream(mistake, findings):
    prefetch(mistake)
    assert {(each.kind, each.cause.line) for each in findings} == {
        ("missing-record-stream", prefetch.__code__.co_firstlineno)
    }


def test_a_kernel_reuses_what_a_side_stream_reads(findings):
    side, x = cuda.Stream(), torch.ones(4, device="cuda")
    y = x + 1
    side.wait_stream(cuda.current_stream())
    with cuda.stream(side):
        y.sum()
    del y
    x + 2
    assert kinds(findings) == ["missing-record-stream"]


REFILLS = [lambda buffer: buffer.add_(1), lambda buffer: buffer.numpy().__iadd__(1)]


@pytest.mark.parametrize("size", [8, 1 << 20])
@pytest.mark.parametrize("refill", REFILLS)
@pytest.mark.parametrize("then", [lambda buffer: cuda.synchronize(), lambda buffer: buffer.cuda(non_blocking=True)])
def test_a_pinned_buffer_refilled_during_its_copy(size, refill, then, findings):
    buffer = torch.zeros(size, pin_memory=True)
    buffer.cuda(non_blocking=True)
    refill(buffer)
    then(buffer)
    assert kinds(findings) == ["pinned-source-overwritten"]


WAITS = {
    "item": lambda copy: copy.sum().item(),
    "event": lambda copy: cuda.current_stream().record_event().synchronize(),
    "a blocking copy": lambda copy: torch.ones(1).cuda(),
}


@pytest.mark.parametrize("wait", WAITS.values(), ids=WAITS)
def test_a_pinned_buffer_refilled_after_a_wait(wait, findings):
    buffer = torch.zeros(8, pin_memory=True)
    for step in range(3):
        wait(buffer.fill_(step).cuda(non_blocking=True))
    assert not findings


def test_sources_that_need_no_wait(findings):
    pageable, rows, offloaded = torch.zeros(8), torch.zeros(3, 8, pin_memory=True), torch.zeros(8, pin_memory=True)
    for step in range(3):
        pageable.fill_(step).cuda(non_blocking=True)
        rows[step].fill_(step).cuda(non_blocking=True)
        torch.full((8,), step).pin_memory().cuda(non_blocking=True)
        offloaded.copy_(offloaded.cuda(non_blocking=True) + 1, non_blocking=True)
    cuda.synchronize()
    assert not findings
