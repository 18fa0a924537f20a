# kind: device-assert

import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset

VOID = 255


class Masks(Dataset):
    def __len__(self):
        return 4

    def __getitem__(self, index):
        mask = torch.randint(3, (4, 4))
        mask[0] = VOID  # cause
        return torch.rand(3, 4, 4), mask


model = nn.Conv2d(3, 3, 1).cuda()
criterion = nn.CrossEntropyLoss()  # cause
for image, mask in DataLoader(Masks(), batch_size=2):
    print(criterion(model(image.cuda()), mask.cuda()).item())
