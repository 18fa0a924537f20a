"""Triton kernels give torch's values, and are refused where a GPU refuses them."""

import os

import pytest
import triton  # before torch, so that drygpu finds it loaded
import triton.language as tl

# isort: split
import torch
from torch.testing import assert_close
from torch.utils._triton import has_triton
from triton.language import exp
from triton.language.extra import libdevice
from triton.language.extra.libdevice import tanh
from triton.tools.tensor_descriptor import TensorDescriptor

torch.manual_seed(0)
driver = triton.runtime.driver.active
assert has_triton() and driver.get_current_target().backend == "cuda"
assert driver.utils.get_device_properties(0)["multiprocessor_count"] > 0


@triton.jit
def apply(a, b, out, scale, function: tl.constexpr, size: tl.constexpr):
    at = tl.arange(0, size)
    tl.store(out + at, function(tl.load(a + at), tl.load(b + at), scale))


def check(function, expected, a, b, scale=0.1, **tolerances):
    out = torch.empty_like(expected)
    apply[(1,)](a, b, out, scale, function, a.numel())
    assert_close(out, expected, **tolerances)


@triton.jit
def arithmetic(x, y, scale):
    return tl.where(x < y, x * y + 1.5, tl.abs(-x - y))


@triton.jit
def reductions(x, y, scale):
    return x.to(tl.float32) * 0 + x.sum() + tl.max(y) + tl.argmin(x, 0) + tl.cumsum(y, 0)


@triton.jit
def product(x, y, scale):
    return tl.dot(x.reshape(16, 16), y.reshape(16, 16)).reshape(256)


@triton.jit
def first(x, y, scale):
    return x


@triton.jit
def truncated(x, y, scale):
    return x.to(tl.bfloat16, fp_downcast_rounding="rtz")


@triton.jit
def special(x, y, scale):
    return tanh(x) + libdevice.pow(tl.abs(y), scale.to(x.dtype)) + libdevice.erfc(x) + exp(y) + libdevice.rsqrt(x * x)


@triton.jit
def pythonic(x, y, scale):
    total = 0
    for step in range(-3, 0):
        total += step // 2  # towards zero
    assert scale < 0
    return tl.where((x > 0 and y > 0) or not x > -1, min(x, y), max(x, y)) + total


for dtype in (torch.bfloat16, torch.float16, torch.float32):
    a, b = torch.randn(2, 256, device="cuda", dtype=dtype)
    check(arithmetic, torch.where(a < b, a * b + 1.5, (a + b).abs()), a, b, rtol=0, atol=0)
    check(product, (a.view(16, 16).float() @ b.view(16, 16).float()).flatten(), a, b)
    a, b = torch.randint(-4, 5, (2, 16), device="cuda").to(dtype)
    check(reductions, (a.sum() + b.max() + a.argmin() + b.cumsum(0)).float(), a, b)

a, b = torch.randn(2, 256, device="cuda")
for dtype in (torch.bfloat16, torch.float16, torch.float64, torch.int32, torch.float8_e5m2):
    check(first, a.to(dtype), a, b, rtol=0, atol=0)
    check(first, a.to(dtype).float().bfloat16(), a.to(dtype), b, rtol=0, atol=0)
check(truncated, (a.view(torch.int32) & -65536).view(torch.float32), a, b, rtol=0, atol=0)
check(special, a.tanh() + b.abs() ** 0.1 + a.erfc() + b.exp() + 1 / a.abs(), a, b)
chosen = ((a > 0) & (b > 0)) | (a <= -1)
check(pythonic, torch.where(chosen, a.minimum(b), a.maximum(b)) - 2, a, b)
assert "interpreter_builder" not in globals()


@triton.jit
def accumulate(source, total, size: tl.constexpr):
    at = tl.program_id(0) * size + tl.arange(0, size)
    tl.atomic_add(total + at % 2, tl.load(source + at))


def grid(arguments):
    return (triton.cdiv(8, arguments["size"]),)


x = torch.arange(8.0, device="cuda", dtype=torch.bfloat16)
configs = [triton.Config({"size": 2}), triton.Config({"size": 4})]
for reset, expected in (["total"], [12, 16]), ([], [24, 32]):  # without the reset, tuning spoils the first result
    total = x.new_zeros(2)
    triton.autotune(configs, key=[], reset_to_zero=reset)(accumulate)[grid](x, total)
    assert total.tolist() == expected


@triton.jit
def copy_tile(source, target):
    target.store([0, 0], source.load([0, 8]))


tile, square = torch.empty(8, 8, device="cuda"), torch.randn(8, 16, device="cuda")
copy_tile[(1,)](TensorDescriptor.from_tensor(square, [8, 8]), TensorDescriptor.from_tensor(tile, [8, 8]))
assert_close(tile, square[:, 8:])


@triton.jit
def copy(source, target, size: tl.constexpr):
    at = tl.arange(0, size)
    tl.store(target + at, tl.load(source + at))


def copied(x, size=8):
    y = torch.empty_like(x)
    copy[(1,)](x, y, size)
    return y * 2


assert_close(torch.compile(copied, fullgraph=True)(x), x * 2)
graph = torch.cuda.CUDAGraph()
with torch.cuda.graph(graph):
    replayed = copied(x)
x += 1
graph.replay()
assert_close(replayed, x * 2)

with pytest.raises(triton.CompilationError, match="size"):
    copied(x, size=6)
with pytest.raises(RuntimeError, match="invalid argument"):
    accumulate[(1, 70000)](x, total, 2)
check(first, a, a.cpu().pin_memory(), b)
if os.environ.get("TRITON_INTERPRET"):
    check(first, a.cpu(), a.cpu(), b.cpu())
else:
    with pytest.raises(ValueError, match="cannot be accessed from Triton"):
        check(first, a, a.cpu(), b)


@triton.jit
def through_table(table, target):
    tl.store(target, tl.load(tl.load(table).to(tl.pointer_type(tl.float32))))


through_table[(1,)](torch.tensor([b.data_ptr()], device="cuda"), tile)
assert tile[0, 0] == b[0]
wide = torch.ones(1024, device="cuda")
copy[(1,)](torch.full((8,), 2.0, device="cuda"), wide, 1024)
assert wide.sum() == 16  # what lies past the source reads as 0
copy[(1,)](wide, tile, 128)  # within the 512 bytes that a GPU would give it
with pytest.raises(RuntimeError, match=r"__main__\.copy writes outside"):
    copy[(1,)](wide, tile, 256)


@triton.jit
def assembly(target):
    x = tl.load(target)
    tl.store(target, tl.inline_asm_elementwise("mov.b32 $0, $1;", "=r,r", [x], tl.float32, True, 1))


with pytest.raises(RuntimeError, match=r"Triton kernel __main__\.assembly, .*inline_asm"):
    assembly[(1,)](a)  # finding: unsupported
print("finished")
