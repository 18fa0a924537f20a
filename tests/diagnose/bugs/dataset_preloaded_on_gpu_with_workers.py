# kind: cuda-after-fork

import torch
from torch.utils.data import DataLoader, TensorDataset

features = torch.randn(8, 4).cuda()  # cause
loader = DataLoader(TensorDataset(features), batch_size=4, num_workers=1, multiprocessing_context="fork")  # cause
for (x,) in loader:
    print(x.sum())
