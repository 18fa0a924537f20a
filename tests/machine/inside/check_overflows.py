"""An inf or NaN that half precision makes is reported if it reaches the loss, at the operator that made it."""

import linecache

import pytest
import torch
from torch import nn
from torch.nn import functional


def weight(value=1.0, dtype=torch.float16):
    return torch.full((4, 4), value, dtype=dtype, device="cuda", requires_grad=True)


def train(model, optimizer, loss_of, scaler=None):
    scaler = scaler or torch.amp.GradScaler(enabled=False)
    for _ in range(3):
        optimizer.zero_grad()
        scaler.scale(loss_of(model)).backward()
        scaler.step(optimizer)  # step
        scaler.update()


def product_under_autocast():
    with torch.autocast("cuda"):
        scores = weight(200, torch.float32) @ weight(200, torch.float32)  # cause
        loss = scores.softmax(1).log().mean()
    torch.amp.GradScaler().scale(loss).backward()


def in_place():
    hidden = weight(300) + 1
    hidden[1:3].mul_(300)  # cause
    torch.cat([hidden.float(), hidden.float()]).t()[::2].sum().backward()


def conversion():
    narrow = weight(1e5, torch.float32).half()  # cause
    narrow.float().mean().backward()


def lost_epsilon():
    x = weight(0)
    unit = x / (x.abs() + 1e-12)  # cause
    unit.mean().backward()


def rounded_probability():
    chance = weight(20, torch.bfloat16).sigmoid()
    loss = -(1 - chance).log()  # cause
    loss.mean().backward()


def behind_a_harmless_one():
    mask = torch.finfo(torch.float16).min * torch.ones(4, 4, dtype=torch.float16, device="cuda").triu(1)
    attention = (weight(-100) + mask).softmax(1)
    large = (attention * 1000).square()  # cause
    large.float().mean().backward()


@torch.no_grad()
def evaluation():
    logits = weight(200) @ weight(200)  # cause
    functional.cross_entropy(logits, torch.arange(4, device="cuda"))


@pytest.mark.parametrize(
    "program",
    [
        evaluation,
        product_under_autocast,
        in_place,
        conversion,
        lost_epsilon,
        rounded_probability,
        behind_a_harmless_one,
    ],
)
def test_the_first_operator_is_named(program, findings):
    program()
    (finding,) = findings
    assert finding.kind == "float16-overflow"
    assert linecache.getline(__file__, finding.cause.line).endswith("# cause\n")


def test_adam_on_float16_weights(findings):
    model = nn.Embedding(4, 2).cuda().half()
    train(model, torch.optim.Adam(model.parameters()), lambda model: model.weight.float().mean() * 1e-3)
    assert linecache.getline(__file__, findings[0].cause.line).endswith("# step\n")
    assert "float32" in findings[0].fix and "optimizer's step" in findings[0].message


@pytest.mark.parametrize("scaled", [False, True])
def test_a_scaler_handles_the_backward_pass(scaled, findings):
    def loss_of(model):
        with torch.autocast("cuda"):
            return model(torch.full((8, 4), 100.0, device="cuda")).sum() * 1000

    model = nn.Linear(4, 1).cuda()
    train(model, torch.optim.SGD(model.parameters(), 0.1), loss_of, torch.amp.GradScaler(enabled=scaled))
    assert {"backward pass" in finding.message for finding in findings} == (set() if scaled else {True})


HEALTHY = {
    "a mask": lambda: weight().masked_fill(torch.eye(4, device="cuda").bool(), -torch.inf).softmax(1).sum(),
    "a mask that overflows": lambda: (weight(-100) + weight(-65504).triu(1)).softmax(1).sum(),
    "a clamp": lambda: (weight(300) * 300).clamp(max=6e4).float().mean(),
    "a branch that is not taken": lambda: torch.where(weight(0) > 0, weight(0).log(), 0).sum(),
    "a part that is not used": lambda: (weight(300).triu(3) * 300)[1:].sum(),
    "bfloat16": lambda: (weight(300, torch.bfloat16) * 300).mean(),
    "a scale that will be lowered": lambda: weight(2).mean() * 65536.0,
    "a batch without labels": lambda: functional.cross_entropy(weight(), torch.full((4,), -100, device="cuda")),
    "an inf that was asked for": lambda: weight().masked_fill(weight() > 0, torch.inf).sum(),
    "an inf in the data": lambda: (torch.full((4, 4), torch.inf).cuda().half().mul_(2) * weight()).sum(),
    "float32's own NaN": lambda: functional.relu(weight(-300) * 300).float().sub(1).sqrt().sum(),
}


@pytest.mark.parametrize("loss_of", HEALTHY.values(), ids=HEALTHY)
def test_half_precision_is_not_blamed(loss_of, findings):
    loss_of().backward()
    assert not findings


def test_a_model_compiles_for_any_batch_size_after_an_overflow(findings):
    assert (weight(300) * 300).isinf().all()
    model = nn.Linear(4, 4).cuda()
    compiled = torch.compile(model, dynamic=True)
    hidden = weight(dtype=torch.float32)[:3] * 2
    torch.testing.assert_close(compiled(hidden), model(hidden))
    assert not findings
