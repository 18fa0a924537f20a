"""`flash_attention_2` on a padded batch gives what eager attention gives."""

from transformers import PreTrainedModel  # first, so that its own `import torch` starts drygpu

# isort: split
import torch
from transformers import AutoModelForCausalLM, LlamaConfig
from transformers.utils import is_flash_attn_2_available

assert not is_flash_attn_2_available()
ids = torch.randint(32, (2, 8), device="cuda")
mask = torch.arange(8, device="cuda") < torch.tensor([[8], [5]], device="cuda")
results = []
for attention in ("eager", "flash_attention_2"):
    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 4, "num_key_value_heads": 2}
    config = LlamaConfig(vocab_size=32, num_hidden_layers=1, initializer_range=0.2, **sizes)
    model = AutoModelForCausalLM.from_config(config, attn_implementation=attention, dtype=torch.float16).cuda()
    assert isinstance(model, PreTrainedModel) and model.config._attn_implementation == attention
    output = model(ids, attention_mask=mask, labels=ids.masked_fill(~mask, -100))
    output.loss.backward()
    results.append((output.logits[mask], model.model.layers[0].self_attn.k_proj.weight.grad))
torch.testing.assert_close(*results, atol=1e-2, rtol=1e-2)
print("finished")
