"""The apex stand-in on two ranks, against torch's optimizers and formulas written out."""

import copy
import os

import apex  # before torch
import pytest
import torch
import torch.distributed as dist
from apex import amp
from apex.normalization import FusedLayerNorm, FusedRMSNorm, MixedFusedLayerNorm
from apex.optimizers import FusedAdam, FusedLAMB, FusedSGD
from torch import nn
from torch.testing import assert_close

rank = int(os.environ["LOCAL_RANK"])
torch.cuda.set_device(rank)
dist.init_process_group("nccl")
torch.manual_seed(0)

x = torch.randn(4, 8, device="cuda", requires_grad=True)
for layer, centred in (FusedLayerNorm(8), x - x.mean(1, keepdim=True)), (FusedRMSNorm([8]), x):
    nn.init.normal_(layer.cuda().weight)
    results = layer(x), centred / (centred.square().mean(1, keepdim=True) + 1e-5).sqrt() * layer.weight
    assert_close(*((each, *torch.autograd.grad(each, [x, layer.weight], x.detach())) for each in results))
    with torch.autocast("cuda", torch.bfloat16):
        assert layer(x).dtype == torch.bfloat16
    with pytest.raises(RuntimeError, match="expected scalar type Half but found Float"):
        layer(x.half())
assert MixedFusedLayerNorm(8).cuda()(x.half()).dtype == torch.float32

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
with pytest.raises(RuntimeError, match="expected input to be on cuda"):
    trained(FusedAdam, device="cpu")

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

with pytest.raises(RuntimeError, match=r"Found param weight with type torch\.FloatTensor"):
    amp.initialize(nn.Linear(2, 2))
half = amp.initialize(nn.BatchNorm1d(4).cuda(), opt_level="O3")
assert half.weight.dtype == torch.float16 and half(inputs[0]).dtype == torch.float32
dist.destroy_process_group()
print("finished")
