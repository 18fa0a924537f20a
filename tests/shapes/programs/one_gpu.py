"""Far more than the host could hold, on one GPU and on the CPU."""

import copy
import resource

import pytest
import torch
import torch.nn.functional as F
from torch import nn

GIB = 1 << 30

# A model of 16 GiB is built on the CPU, copied, moved and trained with a gradient scaler.
model = nn.Sequential(nn.Embedding(32768, 32768), *(nn.Linear(32768, 32768, bias=False) for _ in range(3)))
spare = copy.deepcopy(model)
model.cuda()
assert torch.cuda.memory_allocated() == 16 * GIB
optimizer, scaler = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9), torch.amp.GradScaler()
tokens = torch.randint(32768, (4096,)).cuda()
for _ in range(2):
    with torch.autocast("cuda", torch.float16):
        loss = F.cross_entropy(model(tokens), tokens)
    scaler.scale(loss).backward()
    scaler.step(optimizer)
    scaler.update()
    optimizer.zero_grad()
assert scaler.get_scale() == 65536 and len(optimizer.state) == 4  # no step was skipped
print("loss", loss.item())  # read
if loss.item() > 100:  # branch
    print("diverged")

# Small tensors and whole numbers are real.
lengths = torch.tensor([3, 5000]).cuda()
mask = torch.arange(8192, device="cuda") < lengths[:, None]
assert mask.sum().tolist() == 5003 and torch.ones(8, device="cuda").sum().item() == 8
states = torch.randn(2, 8192, 65536, device="cuda")
assert states[mask].shape == (5003, 65536)

# Stand-ins are finite, in range and spread.
assert states.isfinite().all() and not states.isnan().any()
scores = states[0] @ torch.randn(65536, 8, device="cuda")
shares = scores.topk(2).indices.flatten().bincount(minlength=8) / 16384
assert shares.min() > 0.1 and shares.max() < 0.15
logits = states[:, -1]
assert logits.softmax(-1).multinomial(1).min() >= 0 and logits.argmax(-1).max() < 65536
assert 0 < states[0, :4].cpu().numpy().min() < 1

# The rules still hold.
with pytest.raises(RuntimeError, match="same device"):
    states + torch.empty(states.shape)
with pytest.raises(RuntimeError, match="same dtype"):
    states[0] @ states[1].T.half()
with pytest.raises(RuntimeError, match=r"mat1 and mat2 shapes cannot be multiplied \(8192x65536 and 8192x65536\)"):
    states[0] @ states[1]
with pytest.raises(RuntimeError, match=r"The size of tensor a \(65536\) must match the size of tensor b \(3\)"):
    states + torch.ones(3, device="cuda")
with pytest.raises(torch.OutOfMemoryError):
    states.repeat(16, 1, 1)
assert resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 < 2 * GIB
print("finished", flush=True)
model(tokens + 32768)  # assert
