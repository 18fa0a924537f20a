from torch import nn


class Parallel(nn.DataParallel):
    def __init__(self, module):
        super().__init__(module)
        self.in_features = None


model = Parallel(nn.Linear(2, 2).cuda())
model.out_features = model.module.out_features = 3
