# says: Dropout was switched off
# says: had 4 samples and not 2
import torch
from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainingArguments

seeded = torch.Generator().manual_seed(0)
texts = [torch.randint(1, 64, (4 + number % 7,), generator=seeded) for number in range(37)]


def pad(rows):
    tokens = torch.nn.utils.rnn.pad_sequence(rows, batch_first=True)
    return {"input_ids": tokens, "attention_mask": tokens > 0, "labels": tokens.masked_fill(tokens == 0, -100)}


model = GPT2LMHeadModel(GPT2Config(vocab_size=64, n_positions=16, n_embd=32, n_layer=2, n_head=2))
batches = {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 2, "num_train_epochs": 2}
quiet = {"report_to": [], "disable_tqdm": True, "remove_unused_columns": False}
arguments = TrainingArguments("out", learning_rate=1e-3, warmup_steps=2, eval_strategy="epoch", **batches, **quiet)
Trainer(model, arguments, data_collator=pad, train_dataset=texts[:32], eval_dataset=texts[32:]).train()
