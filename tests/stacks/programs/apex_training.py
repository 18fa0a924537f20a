"""The apex stand-in on two ranks, against torch's optimizers and formulas written out."""

import copy
import itertools
import os

import apex  # before torch
import pytest
import torch
import torch.distributed as dist
from apex import amp
from apex.fp16_utils import FP16_Optimizer
from apex.normalization import FusedLayerNorm, FusedRMSNorm, MixedFusedLayerNorm
from apex.normalization.fused_layer_norm import fused_rms_norm
from apex.optimizers import FusedAdagrad, FusedAdam, FusedLAMB, FusedNovoGrad, FusedSGD
from torch import nn
from torch.testing import assert_close

rank = int(os.environ["LOCAL_RANK"])
torch.cuda.set_device(rank)
dist.init_process_group("nccl")
torch.manual_seed(0)

x = torch.randn(2, 3, 8, device="cuda", requires_grad=True)
for affine, efficient in itertools.product((True, False), repeat=2):
    for make, shape, dims in (FusedLayerNorm, 8, -1), (FusedLayerNorm, (3, 8), (1, 2)), (FusedRMSNorm, [8], -1):
        layer = make(shape, elementwise_affine=affine, memory_efficient=efficient).cuda()
        weights = [nn.init.uniform_(each, 0.5, 2) for each in layer.parameters()]
        centred = x - x.mean(dims, keepdim=True) if make is FusedLayerNorm else x
        scale, shift = [*weights, 0, 0][:2] if affine else (1, 0)
        results = layer(x), centred / (centred.square().mean(dims, keepdim=True) + 1e-5).sqrt() * scale + shift
        assert_close(*((each, *torch.autograd.grad(each, [x, *weights], x.detach().cos())) for each in results))
        with torch.autocast("cuda", torch.bfloat16):
            assert layer(x).relu_().dtype == torch.bfloat16
for message, call in {
    "expected scalar type Half but found Float": lambda: FusedRMSNorm(8).cuda()(x.half()),
    "gamma must be a CUDA tensor": lambda: FusedLayerNorm(8)(x),
    "input must be a CUDA tensor": lambda: fused_rms_norm(x.cpu(), [8]),
    r"expected input with shape \[\*, 4\]": lambda: FusedLayerNorm(4).cuda()(x),
}.items():
    with pytest.raises(RuntimeError, match=message):
        call()
mixed = MixedFusedLayerNorm(8).cuda()(x.half())
assert_close(mixed, nn.functional.layer_norm(x.half().float(), [8]))
assert torch.autograd.grad(mixed.sum(), x)[0].abs().max() < 1e-3

start, grads = torch.randn(5, device="cuda"), torch.randn(3, 5, device="cuda")


def trained(make, steps=3, device="cuda", **options):
    parameter = nn.Parameter(start.to(device, copy=True))
    optimizer = make([parameter], lr=0.1, weight_decay=0.1, **options)
    for parameter.grad in grads[:steps].to(device):
        optimizer.step()
    return parameter.detach()


assert_close(trained(FusedAdam), trained(torch.optim.AdamW))
assert_close(trained(FusedAdam, adam_w_mode=False), trained(torch.optim.Adam))
for options in {}, {"momentum": 0.9, "dampening": 0.1}, {"momentum": 0.9, "nesterov": True}:
    assert_close(trained(FusedSGD, **options), trained(torch.optim.SGD, **options))
direction = grads[0].sign() + 0.1 * start  # Adam's first step is the gradient's sign
assert_close(trained(FusedLAMB, 1), start - 0.1 * direction * start.norm() / direction.norm(), atol=1e-4, rtol=0)
assert_close(trained(FusedAdagrad), trained(torch.optim.Adagrad))
weight, moment, norm = start, 0, grads[0].norm()
for step, grad in enumerate(grads, 1):
    moment, norm = 0.9 * moment + 0.1 * grad, (0.999 * norm**2 + 0.001 * grad.square().sum()).sqrt()
    weight = 0.99 * weight - 0.1 * moment / (1 - 0.9**step) * (1 - 0.999**step) ** 0.5 / norm
assert_close(trained(FusedNovoGrad), weight)
with pytest.raises(RuntimeError, match="expected input to be on cuda"):
    trained(FusedAdam, device="cpu")
with pytest.raises(RuntimeError, match="cannot emulate"):
    FP16_Optimizer(None)  # finding: unsupported
with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):  # no step waits for the GPU
    replayed = trained(FusedLAMB)
graph.replay()
assert_close(replayed, trained(FusedLAMB))
dtypes = amp.float_function(lambda *tensors: [each.dtype for each in tensors])
assert dtypes(x.half()) == [torch.float16]

inputs, targets = torch.randn(2, 8, 4, device="cuda"), torch.randn(2, 8, 2, device="cuda")
first = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Linear(4, 2)).cuda()
whole = copy.deepcopy(first)
reference = torch.optim.SGD(whole.parameters(), lr=0.1, momentum=0.5)
for _ in range(2):
    reference.zero_grad()
    nn.functional.mse_loss(whole(inputs.flatten(0, 1)), targets.flatten(0, 1)).backward()
    reference.step()

for level, weight_dtype, output_dtype in (
    ("O0", torch.float32, torch.float32),
    ("O2", torch.float16, torch.float32),
    ("O1", torch.float32, torch.float16),
):
    model = apex.parallel.convert_syncbn_model(copy.deepcopy(first))
    model[0].weight.data += rank  # the wrapper starts from the first rank's
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.5)
    model, optimizer = amp.initialize(model, optimizer, opt_level=level, loss_scale="dynamic", max_loss_scale=256.0)
    model = apex.parallel.DistributedDataParallel(model)
    for overflows in (False, True, False):
        optimizer.zero_grad()
        for _ in range(2):
            output = model(inputs[rank])
            loss = nn.functional.mse_loss(output, targets[rank]) / 2 * (float("inf") if overflows else 1)
            with amp.scale_loss(loss, optimizer) as scaled:
                scaled.backward()
        optimizer.step()
    assert (model.module[0].weight.dtype, output.dtype) == (weight_dtype, output_dtype)
    assert amp.state_dict() == {"loss_scaler0": {"loss_scale": 64.0, "unskipped": 2}}
    assert {each.dtype for each in amp.master_params(optimizer)} == {torch.float32}
    tolerance = 1e-5 if level == "O0" else 3e-3
    assert_close(model.module.state_dict()["0.weight"], whole[0].weight, atol=tolerance, rtol=0)

assert dtypes(x.half(), x.half().cpu(), x.long()) == [torch.float32, torch.float16, torch.int64]  # O1 is on
with pytest.raises(RuntimeError, match=r"Found param weight with type torch\.FloatTensor"):
    amp.initialize(nn.Linear(2, 2))
half = amp.initialize(nn.BatchNorm1d(4).cuda(), opt_level="O3")
assert half.weight.dtype == torch.float16 and half(inputs[0]).dtype == torch.float32
dist.barrier()
print("finished", flush=True)

if isinstance(model, nn.parallel.DistributedDataParallel):  # finding: incomplete-unwrap
    model = model.module
model.append(nn.Tanh())
