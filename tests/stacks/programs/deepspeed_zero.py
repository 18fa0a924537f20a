"""Each stage of ZeRO on two ranks trains to the weights that torch's AdamW gives for the whole batch."""

import copy
import importlib.util
import tempfile

import deepspeed
import pytest
import torch
from deepspeed.ops.lamb import FusedLamb
from deepspeed.ops.lion import FusedLion
from deepspeed.ops.op_builder import QuantizerBuilder
from torch import nn
from torch.testing import assert_close

deepspeed.init_distributed()
rank = torch.distributed.get_rank()
torch.cuda.set_device(rank)
torch.manual_seed(0)
first, inputs = nn.Sequential(nn.Linear(8, 16), nn.Tanh(), nn.Linear(16, 2)), torch.randn(3, 2, 4, 8)
whole = copy.deepcopy(first)
reference = torch.optim.AdamW(whole.parameters(), lr=0.01, weight_decay=0.1)
for batch in inputs:
    reference.zero_grad()
    whole(batch).square().mean().backward()
    reference.step()

SMALL_BUCKETS = {"reduce_bucket_size": 1000, "allgather_bucket_size": 1000, "stage3_prefetch_bucket_size": 1000}
OFFLOAD = {"offload_optimizer": {"device": "cpu", "pin_memory": True}}
for zero in {"stage": 1}, {"stage": 2}, {"stage": 2, **OFFLOAD}, {"stage": 3, **OFFLOAD}, {"stage": 3}:
    config = {
        "train_micro_batch_size_per_gpu": 4,
        "gradient_clipping": 0.0,
        "optimizer": {"type": "AdamW", "params": {"lr": 0.01, "weight_decay": 0.1}},
        "zero_optimization": zero | SMALL_BUCKETS,
    }
    model = copy.deepcopy(first)
    engine, *_ = deepspeed.initialize(model=model, model_parameters=model.parameters(), config=config)
    for batch in inputs:
        engine.backward(engine(batch[rank].cuda()).square().mean())
        engine.step()
    with deepspeed.zero.GatheredParameters(list(model.parameters())):
        assert_close([each.cpu() for each in model.parameters()], list(whole.parameters()))
    engine.destroy()

weight = nn.Parameter(torch.ones(2, device="cuda"))
weight.grad = torch.tensor([3.0, -2.0], device="cuda")
FusedLion([weight], lr=0.1, weight_decay=0.5).step()
assert weight.tolist() == pytest.approx([0.85, 1.05])
before = weight.detach().clone()
direction = weight.grad.sign() * 0.1 / 0.001**0.5 + 0.5 * before  # the moments are not corrected here
FusedLamb([weight], lr=0.1, weight_decay=0.5, bias_correction=False).step()
assert_close(weight.detach(), before - 0.1 * direction * before.norm() / direction.norm())
with pytest.raises(RuntimeError, match="DeepSpeed's CUDA operator quantizer"):
    QuantizerBuilder().load()  # finding: unsupported

layer, gradients = nn.Sequential(nn.Linear(8, 8), nn.Dropout()).cuda(), []
for call in (deepspeed.checkpointing.checkpoint, nn.Module.__call__):
    torch.manual_seed(1)
    call(layer, x := inputs[0, 0].cuda().requires_grad_()).sum().backward()
    gradients.append(x.grad)
assert_close(*gradients)

if importlib.util.find_spec("transformers"):
    from transformers import AutoModelForCausalLM, LlamaConfig, Trainer, TrainingArguments

    config["optimizer"]["params"] = {"lr": "auto"}
    config |= {"bf16": {"enabled": True}, "gradient_clipping": "auto"}
    sizes = LlamaConfig(vocab_size=32, hidden_size=16, intermediate_size=32, num_hidden_layers=1, num_attention_heads=2)
    data = [{"input_ids": torch.arange(8), "labels": torch.arange(8)}] * 32
    with tempfile.TemporaryDirectory() as folder:
        quiet = {"save_strategy": "no", "report_to": [], "disable_tqdm": True, "logging_steps": 1}
        options = {"per_device_train_batch_size": 4, "max_steps": 3, "learning_rate": 0.01, "bf16": True}
        arguments = TrainingArguments(folder, deepspeed=config, **options, **quiet)
        trainer = Trainer(AutoModelForCausalLM.from_config(sizes), arguments, train_dataset=data)
        trainer.train()
    losses = [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]
    assert losses[2] < losses[1] < losses[0]
torch.distributed.destroy_process_group()
print("finished")
