"""Triton answers questions about the GPU. A launch is refused, unless its interpreter is on."""

import os

import pytest
import torch
import triton
import triton.language as tl
from torch.utils._triton import has_triton


@triton.jit
def double(source, target, size: tl.constexpr):
    offsets = tl.arange(0, size)
    tl.store(target + offsets, tl.load(source + offsets) * 2)


def twice(x):  # finding: unsupported
    y = torch.empty_like(x)
    double[(1,)](x, y, 4)  # finding: unsupported
    return y


x = torch.arange(4.0, device="cuda")
if os.environ.get("TRITON_INTERPRET"):
    print(twice(x))
else:
    driver = triton.runtime.driver.active
    assert has_triton() and driver.get_current_target().backend == "cuda"
    assert driver.utils.get_device_properties(0)["multiprocessor_count"] > 0
    tuned = triton.autotune([triton.Config({"size": 2}), triton.Config({"size": 4})], key=[])(double)
    with pytest.raises(RuntimeError, match=r"Triton kernel __main__\.double"):
        twice(x)
    with pytest.raises(RuntimeError, match=r"Triton kernel __main__\.double"):
        tuned[(1,)](x, x)  # finding: unsupported
    with pytest.raises(RuntimeError, match=r"Triton kernel __main__\.double"):
        torch.compile(twice, fullgraph=True)(x)
print("finished")
