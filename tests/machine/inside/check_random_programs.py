"""Random programs of views, in-place operators, `out=`, resizes and moves do on a GPU what they do on the CPU."""

import itertools
import warnings

import torch
from hypothesis import given, settings
from hypothesis import strategies as st


def move(x, home):
    """Away and back. On the CPU that is two copies, too."""
    return x.to("cuda:0" if x.is_cuda else "cpu", copy=True).cpu().to(home, copy=True)


def resize(x, n):
    """Growth leaves memory undefined, so the result is filled."""
    return x.resize_(n, 2).copy_(torch.arange(2.0 * n).view(n, 2))


STEPS = {
    "transpose": lambda x, y, n: x.transpose(0, -1),
    "slice": lambda x, y, n: x[n % 2 :: 1 + n % 3],
    "select": lambda x, y, n: x.select(-1, 0),
    "reshape": lambda x, y, n: x.reshape(-1),
    "view": lambda x, y, n: x.view(-1, 1),
    "expand": lambda x, y, n: x.expand(2, *x.shape),
    "unfold": lambda x, y, n: x.unfold(0, 1, 2),
    "detach": lambda x, y, n: x.detach(),
    "contiguous": lambda x, y, n: x.contiguous(),
    "negative view": lambda x, y, n: x._neg_view(),
    "add": lambda x, y, n: x + y,
    "cat": lambda x, y, n: torch.cat([x, y]),
    "sort": lambda x, y, n: x.sort().values,
    "double": lambda x, y, n: x.double(),
    "add_": lambda x, y, n: x.add_(y),
    "mul_": lambda x, y, n: x.mul_(n),
    "copy_": lambda x, y, n: x.copy_(y),
    "t_": lambda x, y, n: x.t_(),
    "index_put_": lambda x, y, n: x.index_put_((torch.tensor([0]),), torch.tensor(n, dtype=x.dtype)),
    "foreach_": lambda x, y, n: (torch._foreach_add_([x, y], n), x)[1],
    "out": lambda x, y, n: torch.neg(x, out=y) if x.shape == y.shape else torch.neg(x, out=x.new_empty(0)),
    "resizing out": lambda x, y, n: torch.cat([x, x], out=y.new_empty(n)),
    "resize_": lambda x, y, n: resize(x, n),
    "set_": lambda x, y, n: x.new_empty(0).set_(x.untyped_storage(), x.storage_offset(), x.shape, x.stride()),
    "move": lambda x, y, n: move(x, x.device),
}


def trace(program, device):
    tensors = [torch.arange(6.0).view(2, 3).to(device), torch.ones(3, device=device)]
    errors = []
    for name, first, second, n in program:
        try:
            tensors.append(STEPS[name](tensors[first % len(tensors)], tensors[second % len(tensors)], n))
            errors.append(None)
        except (RuntimeError, IndexError) as error:
            errors.append(type(error))
    assert {str(tensor.device) for tensor in tensors} == {device}
    return {
        "errors": errors,
        "values": [tensor.tolist() for tensor in tensors],
        "layouts": [(each.dtype, each.shape, each.stride(), each.storage_offset()) for each in tensors],
        "aliases": [
            (a is b, a.untyped_storage() is b.untyped_storage()) for a, b in itertools.combinations(tensors, 2)
        ],
    }


STEP = st.tuples(st.sampled_from(list(STEPS)), st.integers(0, 11), st.integers(0, 11), st.integers(0, 5))


@settings(derandomize=True, database=None, deadline=None, max_examples=600)
@given(st.lists(STEP, min_size=3, max_size=12))
def test_same_values_and_aliasing_as_on_the_cpu(program):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        assert trace(program, "cuda:1") == trace(program, "cpu")
