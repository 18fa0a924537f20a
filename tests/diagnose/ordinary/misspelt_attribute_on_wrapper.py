from torch import nn

print(nn.DataParallel(nn.Linear(3, 2).cuda()).wieght)
