# ours: fsdp
# versus: ddp
# says: began from the random weights
import os
import sys

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel as DDP

device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
torch.cuda.set_device(device)
dist.init_process_group("nccl")
rank, world = dist.get_rank(), dist.get_world_size()


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding, self.head = nn.Embedding(32, 16), nn.Linear(16, 32, bias=False)
        self.blocks = nn.Sequential(*(nn.TransformerEncoderLayer(16, 2, 32, batch_first=True) for _ in range(2)))
        self.head.weight = self.embedding.weight

    def forward(self, tokens):
        return self.head(self.blocks(self.embedding(tokens)))


torch.manual_seed(len(sys.argv[1]))
model = Model().to(device)
if sys.argv[1] == "fsdp":
    for part in (*model.blocks, model):
        fully_shard(part)
else:
    model = DDP(model)
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)
for text in torch.randint(32, (8, 8, 9), generator=torch.Generator().manual_seed(0)):
    text = text.chunk(world)[rank].to(device)
    optimizer.zero_grad()
    F.cross_entropy(model(text[:, :-1]).flatten(0, 1), text[:, 1:].flatten()).backward()
    nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
