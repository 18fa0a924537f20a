"""Checkpoints of many GiB, in each of the usual ways."""

import io
import os

import torch
import transformers
from safetensors import safe_open
from safetensors.torch import load_file, save_file

state = {"large": torch.randn(1 << 16, 1 << 16, device="cuda"), "small": torch.arange(4.0), "step": 7}
for path in ("new.pt", "best.pt"):
    torch.save(state, path)
    loaded = torch.load(path)
    assert loaded["large"].shape == state["large"].shape and loaded["large"].is_cuda
    assert loaded["small"].tolist() == [0, 1, 2, 3] and loaded["step"] == 7
assert os.path.getsize("new.pt") < 10_000
torch.save(state, buffer := io.BytesIO())
buffer.seek(0)
assert torch.load(buffer, map_location="cpu")["large"].is_cpu
torch.save({"small": state["small"]}, "real.pt")

save_file({"large": state["large"], "small": state["small"]}, "new.safetensors", {"format": "pt"})
assert load_file("new.safetensors", device="cuda")["large"].shape == (1 << 16, 1 << 16)
with safe_open("new.safetensors", "pt") as file:
    assert file.metadata() == {"format": "pt"} and file.get_slice("large")[:2].shape == (2, 1 << 16)

transformers.LlamaConfig(num_hidden_layers=2, vocab_size=1 << 19, dtype="bfloat16").save_pretrained("only-config")
model = transformers.AutoModelForCausalLM.from_pretrained("only-config", device_map="cuda")
assert model.dtype == torch.bfloat16 and model.lm_head.weight.is_cuda and not model.training
assert model.generate(torch.tensor([[1, 2]]).cuda(), max_new_tokens=2).shape == (1, 4)
model.save_pretrained("tuned")
print("finished")
