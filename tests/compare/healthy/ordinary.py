# says: Dropout was switched off
# says: had 8 samples and not 4
# says: BatchNorm takes its statistics
# says: it grows in proportion to the batch
# says: took the samples in the order
import os
import time

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.utils.data import DataLoader, Dataset, DistributedSampler

device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
torch.cuda.set_device(device)
dist.init_process_group("nccl")
rank, world = dist.get_rank(), dist.get_world_size()
images = torch.randn(54, 3, 6, 6, generator=torch.Generator().manual_seed(0))


class Augmented(Dataset):
    def __init__(self, images):
        self.images = images

    def __len__(self):
        return len(self.images)

    def __getitem__(self, index):
        return self.images[index] + 0.1 * torch.randn(3, 6, 6), index % 5


layers = nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.ReLU(), nn.Dropout(0.3), nn.Flatten(), nn.Linear(64, 5)
model = DDP(nn.Sequential(*layers).to(device))
train, test = Augmented(images[:38]), Augmented(images[38:])
sampler = DistributedSampler(train) if world > 1 else None
loader = DataLoader(train, batch_size=4, sampler=sampler, shuffle=sampler is None, num_workers=1)
optimizer = torch.optim.AdamW(model.parameters(), lr=0.005 * world)
schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 2 * len(train) // (4 * world) + 1)
for epoch in range(2):
    began = time.perf_counter()
    if sampler:
        sampler.set_epoch(epoch)
    model.train()
    for x, y in loader:
        loss = F.cross_entropy(model(x.to(device)), y.to(device))
        optimizer.zero_grad()
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        schedule.step()
        if rank == 0:
            print(f"this rank's loss {loss.item()}")
    model.eval()
    totals = torch.zeros(2, device=device)
    with torch.no_grad():
        for x, y in DataLoader(test, batch_size=4, sampler=DistributedSampler(test, shuffle=False)):
            totals += torch.tensor([F.cross_entropy(model(x.to(device)), y.to(device)).item(), 1], device=device)
    seconds = torch.tensor(time.perf_counter() - began, device=device)
    dist.all_reduce(totals)
    dist.all_reduce(seconds, dist.ReduceOp.MAX)
    print((totals[0] / totals[1]).item())
    print(seconds.item())
