import gc
import traceback
import weakref

import torch
from torch import nn


def survive():
    model = nn.DataParallel(nn.Sequential(nn.Linear(4, 4), nn.GRU(4, 4)).cuda())
    optimizer = torch.optim.Adam(model.parameters())
    model(torch.ones(6, 4).cuda())[0].sum().backward()
    optimizer.step()
    batch = torch.ones(1 << 16, device="cuda")
    held = weakref.ref(batch)
    try:
        batch + torch.ones(1 << 16)
    except RuntimeError:
        traceback.format_exc()
        model.cuda()
    del batch
    assert held() is None
    return weakref.ref(model), weakref.ref(optimizer)


nn.Linear(4, 4).cuda()(torch.ones(2, 4).cuda()).sum().backward()  # the first products take a lasting workspace
references = survive()
gc.collect()
assert [reference() for reference in references] == [None, None]
