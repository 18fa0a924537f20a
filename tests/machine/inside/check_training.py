"""Whole training steps equal the CPU's."""

import copy
import io

import pytest
import torch
from torch import nn


def network():
    return nn.Sequential(nn.Conv1d(2, 4, 3), nn.GELU(), nn.Flatten(), nn.Linear(16, 3))


def gradients(model, x, labels):
    nn.functional.cross_entropy(model(x), labels).backward()
    return [parameter.grad.cpu() for parameter in model.parameters()]


@pytest.mark.parametrize("batch", [8, 5, 1])
def test_data_parallel_gradients_equal_those_of_the_whole_batch(batch):
    model, x, labels = network(), torch.randn(batch, 2, 6), torch.randint(3, (batch,))
    parallel = nn.DataParallel(copy.deepcopy(model).cuda())
    torch.testing.assert_close(gradients(parallel, x, labels.cuda()), gradients(model, x, labels))


def test_autograd_crosses_devices():
    x = torch.ones(2, requires_grad=True)
    ((x.cuda(0) * 2).cuda(1).square().cpu() * 3).sum().backward()
    assert x.grad.tolist() == [24, 24]


@pytest.mark.parametrize("options", [{}, {"foreach": False}, {"fused": True}], ids=str)
@pytest.mark.parametrize("optimizer", [torch.optim.AdamW, torch.optim.SGD])
def test_optimizers(optimizer, options):
    start, batches = network(), torch.randn(3, 4, 2, 6)

    def train(device, **options):
        model = copy.deepcopy(start).to(device)
        step = optimizer(model.parameters(), lr=0.01, **options)
        for x in batches:
            step.zero_grad()
            model(x.to(device)).square().mean().backward()
            nn.utils.clip_grad_norm_(model.parameters(), 0.5)
            step.step()
        return model.cpu().state_dict()

    torch.testing.assert_close(train("cuda:1", **options), train("cpu"))


def test_foreach_step_invalidates_a_saved_parameter():
    weight = nn.Parameter(torch.ones(2, device="cuda"))
    loss = weight.square().sum()
    with torch.no_grad():
        torch._foreach_mul_([weight], 2)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_autocast_with_a_gradient_scaler():
    model, x, labels = network(), torch.randn(4, 2, 6), torch.randint(3, (4,))
    on_gpu, scaler = copy.deepcopy(model).cuda(), torch.amp.GradScaler(init_scale=128)
    with torch.autocast("cuda"):
        logits = on_gpu(x.cuda())
        loss = nn.functional.cross_entropy(logits, labels.cuda())
    assert (logits.dtype, loss.dtype) == (torch.float16, torch.float32)
    scaler.scale(loss).backward()
    scaler.unscale_(torch.optim.SGD(on_gpu.parameters()))
    got = [parameter.grad.cpu() for parameter in on_gpu.parameters()]
    torch.testing.assert_close(got, gradients(model, x, labels), rtol=1e-2, atol=1e-3)


@pytest.mark.parametrize("zipped", [True, False])
def test_save_and_load_keep_device_and_sharing(zipped):
    x, file = torch.arange(4.0, device="cuda:1"), io.BytesIO()
    torch.save([x, x[2:]], file, _use_new_zipfile_serialization=zipped)
    file.seek(0)
    whole, tail = torch.load(file, weights_only=zipped)  # torch 2.16 refuses the old format otherwise
    tail += 10
    assert (str(whole.device), whole.tolist()) == ("cuda:1", [0, 1, 12, 13])
