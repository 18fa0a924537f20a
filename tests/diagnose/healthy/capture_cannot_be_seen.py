import copy
import os
import pickle
import sys
import traceback

import torch
from torch import nn


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(4, 4)
        self.last = torch.zeros(4)

    def forward(self, x):
        self.last = self.layer(x).detach()
        return nn.ReLU()(self.layer(x))


def files_in_traceback(action):
    try:
        action()
    except (TypeError, RuntimeError) as error:
        return {os.path.basename(frame.filename) for frame in traceback.extract_tb(error.__traceback__)[1:]}
    raise AssertionError("nothing was raised")


model, x = Net().cuda(), torch.ones(2, 4).cuda()
assert vars(model).keys() == {*vars(nn.Module()), "last"}
assert b"drygpu" not in pickle.dumps(model.layer)
assert torch.equal(copy.deepcopy(model)(x), model(x))
assert torch.equal(torch.jit._script.script(model.layer)(x), model.layer(x))
assert torch.equal(torch.compile(model, backend="eager", fullgraph=True)(x), model(x))
torch.utils.swap_tensors(nn.Linear(2, 2).cuda().weight, nn.Linear(2, 2).cuda().weight)
if sys.version_info >= (3, 11):  # before that, a frame cannot take itself out
    assert "watch.py" not in files_in_traceback(lambda: setattr(model, "layer", 3))
    assert "watch.py" not in files_in_traceback(lambda: model.load_state_dict({}))
