# after: https://github.com/huggingface/accelerate/issues/3520
import torch
import torch.nn.functional as F
from accelerate import Accelerator
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

accelerator = Accelerator()
torch.manual_seed(0)
dataset = TensorDataset(torch.randn(64, 6), torch.randn(64, 2))
sampler = DistributedSampler(dataset, accelerator.num_processes, accelerator.process_index)  # bug
# fix: sampler = None
loader = DataLoader(dataset, batch_size=4, sampler=sampler)  # cause
model = nn.Linear(6, 2)
optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
model, optimizer, loader = accelerator.prepare(model, optimizer, loader)  # cause
for x, y in loader:
    accelerator.backward(F.mse_loss(model(x), y))
    optimizer.step()
    optimizer.zero_grad()
