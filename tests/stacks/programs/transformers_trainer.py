"""Trainer follows the CPU's losses: under DataParallel when run alone, and under DDP with torchrun.

The program ends in a bug of its own, which must be blamed on its line and not on the library's.
"""

import copy
import os

import torch
from torch.testing import assert_close
from transformers import AutoModelForCausalLM, LlamaConfig, LlamaForCausalLM, Trainer, TrainingArguments

torch.manual_seed(0)
sizes = {"vocab_size": 64, "hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 4}
start = LlamaForCausalLM(LlamaConfig(**sizes, num_hidden_layers=6, num_key_value_heads=2, pad_token_id=0))
tokens = torch.randint(3, 64, (8, 8))
data = [{"input_ids": row, "labels": row} for row in tokens]

reference, expected = copy.deepcopy(start), []
optimizer = torch.optim.AdamW(reference.parameters(), lr=0.01, eps=1e-2, weight_decay=0)
for _ in range(4):
    optimizer.zero_grad()
    loss = reference(tokens, labels=tokens).loss
    loss.backward()
    torch.nn.utils.clip_grad_norm_(reference.parameters(), 1.0)
    optimizer.step()
    expected.append(loss.item())


def train(dtype, tolerance, resume=None, **options):
    model, seen = copy.deepcopy(start), set()
    model.lm_head.register_forward_hook(lambda module, inputs, output: seen.add((output.get_device(), output.dtype)))
    schedule = {"max_steps": 3, "learning_rate": 0.01, "adam_epsilon": 1e-2, "lr_scheduler_type": "constant"}
    output = {"logging_steps": 1, "save_steps": 2, "report_to": [], "disable_tqdm": True}
    arguments = TrainingArguments("out", per_device_train_batch_size=4, **schedule, **output, **options)
    trainer = Trainer(model=model, args=arguments, train_dataset=data, eval_dataset=data)
    trainer.train(resume)
    losses = [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]
    assert_close([*losses, trainer.evaluate()["eval_loss"]], expected, atol=tolerance, rtol=0)
    if "RANK" in os.environ:
        assert seen == {(int(os.environ["RANK"]), dtype)}, seen
    else:
        assert {gpu for gpu, _ in seen} == {0, 1}  # Trainer does not autocast a DataParallel model


train(torch.float32, 1e-3)
train(torch.float32, 1e-3, resume="out/checkpoint-2")
train(torch.bfloat16, 1e-2, bf16=True)
train(torch.float16, 2e-3, fp16=True)

if "RANK" in os.environ:
    torch.distributed.barrier()
else:
    reference.eval().save_pretrained("saved")
    split = AutoModelForCausalLM.from_pretrained("saved", device_map="auto")
    assert {parameter.get_device() for parameter in split.parameters()} == {0, 1}
    for options in ({}, {"num_beams": 2}, {"cache_implementation": "offloaded"}):
        generated = split.generate(tokens[:2].to(split.device), max_new_tokens=4, **options)
        options.pop("cache_implementation", None)
        assert torch.equal(generated.cpu(), reference.generate(tokens[:2], max_new_tokens=4, **options))
print("finished", flush=True)


class Weighted(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding = torch.nn.Embedding(64, 4)
        self.weights = torch.ones(4)  # finding: unregistered-tensor

    def forward(self, input_ids, labels):
        return {"loss": (self.embedding(input_ids) * self.weights).mean()}


Trainer(model=Weighted(), args=TrainingArguments("out", report_to=[]), train_dataset=data).train()
