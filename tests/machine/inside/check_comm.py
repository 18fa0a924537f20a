"""torch.cuda.comm and torch.cuda.nccl, which copy between the GPUs of one process."""

import pytest
import torch
from torch.cuda import Stream, comm, nccl


def on(index, *shape, **options):
    return torch.zeros(shape, device="cpu" if index is None else index, **options)


REFUSED = {
    "output tensor at index 1 has device 'cpu'": lambda: comm.broadcast(on(0, 4), out=[on(1, 4), on(None, 4)]),
    r"same shape as the source tensor \[4\]": lambda: comm.broadcast(on(0, 4), out=[on(1, 2, 2)]),
    "non-negative device index": lambda: comm.broadcast(on(0, 4), [0, -1]),
    r"must be on devices\[0\]": lambda: comm.broadcast_coalesced([on(1, 4)], [0, 1]),
    "at least one device": lambda: comm.scatter(on(0, 4), []),
    "at least one output tensor": lambda: comm.scatter(on(0, 4), out=[]),
    "output tensor at index 0 has device 'cpu'": lambda: comm.scatter(on(0, 4), out=[on(None, 2), on(1, 2)]),
    r"index 1 has incorrect shape: \[2, 1\]": lambda: comm.scatter(on(0, 4, 3), out=[on(0, 2, 3), on(1, 2, 1)]),
    "Expected 4, but got total size 3": lambda: comm.scatter(on(0, 4), dim=-1, out=[on(0, 2), on(1, 1)]),
    "stream at index 1": lambda: comm.scatter(on(None, 4), [0, 1], streams=[Stream(0), Stream(0)]),
    "input tensors to be CUDA tensors.* device 'cpu'": lambda: comm.gather([on(0, 2), on(None, 2)]),
    r"out tensor to have shape \[4\], but got \[2, 4\]": lambda: comm.gather([on(0, 2), on(1, 2)], out=on(0, 2, 4)),
    "can't be empty": lambda: nccl.all_reduce([]),
    "of the same length": lambda: nccl.all_reduce([on(0, 2), on(1, 2)], [on(0, 2)]),
    "unique devices": lambda: nccl.all_reduce([on(0, 2), on(0, 2)]),
    "cuda dense Tensors": lambda: nccl.all_reduce([on(0, 2), on(None, 2)]),
    "same Tensor dtype": lambda: nccl.broadcast([on(0, 2), on(1, 2, dtype=torch.half)]),
    "have to be contiguous": lambda: nccl.reduce([on(0, 4)[::2], on(1, 2)]),
    "same number of elements": lambda: nccl.all_reduce([on(0, 2), on(1, 3)]),
    "on the same device": lambda: nccl.reduce([on(0, 2), on(1, 2)], on(1, 2)),
    "size_multiplier": lambda: nccl.all_gather([on(0, 2), on(1, 2)], [on(0, 2), on(1, 2)]),
    "invalid root": lambda: nccl.broadcast([on(0, 2), on(1, 2)], root=2),
}


@pytest.mark.parametrize("words", REFUSED)
def test_refusal(words):
    with pytest.raises(RuntimeError, match=words):
        REFUSED[words]()


def test_a_broadcast_keeps_the_source_and_makes_contiguous_copies():
    source = torch.arange(6.0).view(2, 3).cuda().T
    coalesced = [tensor for (tensor,) in comm.broadcast_coalesced([source], [0, 1])]
    for kept, copy in (comm.broadcast(source, [0, 1]), coalesced):
        assert kept is source and copy.is_contiguous() and copy.get_device() == 1
        assert copy.tolist() == source.tolist()


def test_a_scatter_copies_on_the_streams_that_it_is_given(findings):
    streams = [Stream(0), Stream(1)]
    first, second = comm.scatter(torch.arange(4.0), [0, 1], streams=streams)
    with torch.cuda.stream(streams[0]):
        assert (first.tolist(), findings) == ([0, 1], [])
    second.sum()
    assert [finding.kind for finding in findings] == ["stream-race"]


def test_values_of_nccl_within_a_process():
    inputs = [torch.tensor([1.0, 2], device=0), torch.tensor([10.0, 20], device=1)]
    gathered, scattered = [on(0, 2, 2), on(1, 4)], [on(0, 1), on(1, 1)]
    nccl.all_gather(inputs, gathered)
    nccl.reduce_scatter(inputs, scattered)
    nccl.all_reduce(inputs)
    assert [each.tolist() for each in gathered] == [[[1, 2], [10, 20]], [1, 2, 10, 20]]
    assert [each.tolist() for each in scattered + inputs] == [[11], [22], [11, 22], [11, 22]]
