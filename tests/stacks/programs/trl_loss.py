"""trl's default loss, which is a Triton kernel, equals the model's own."""

import copy

import datasets
import torch
from tokenizers import Tokenizer, models
from transformers import AutoModelForCausalLM, LlamaConfig, PreTrainedTokenizerFast
from trl import SFTConfig, SFTTrainer

torch.manual_seed(0)
words = Tokenizer(models.WordLevel({f"w{number}": number for number in range(64)}, unk_token="w0"))
tokenizer = PreTrainedTokenizerFast(tokenizer_object=words, pad_token="w0", eos_token="w2")
sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2}
model = AutoModelForCausalLM.from_config(LlamaConfig(vocab_size=64, initializer_range=0.2, **sizes))
ids, on_cpu = torch.randint(3, 64, (2, 8)), copy.deepcopy(model)
expected = on_cpu(ids, labels=ids).loss
expected.backward()

quiet = {"save_strategy": "no", "report_to": [], "disable_tqdm": True}
one_step = {"max_steps": 1, "optim": "sgd", "learning_rate": 1.0, "max_grad_norm": 0.0, "bf16": False}
data = datasets.Dataset.from_dict({"input_ids": ids.tolist()})
trainer = SFTTrainer(model, SFTConfig("out", **one_step, **quiet), train_dataset=data, processing_class=tokenizer)
torch.testing.assert_close(torch.tensor(trainer.train().training_loss), expected.detach())
for trained, first in zip(model.parameters(), on_cpu.parameters(), strict=True):
    torch.testing.assert_close(trained.cpu(), first - first.grad)
print("finished")
