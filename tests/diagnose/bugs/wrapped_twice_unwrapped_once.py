# kind: wrapper-attribute

from torch import nn


class Net(nn.Linear):
    def describe(self):
        return "net"


def parallel(model):
    return nn.DataParallel(model)  # cause


model = parallel(parallel(Net(2, 2).cuda()))  # cause
print(model.module.describe())  # cause
