# kind: wrapper-prefix

from torch import nn

trained = nn.DataParallel(nn.Linear(2, 2).cuda())
weights = trained.state_dict()  # cause
fresh = nn.Linear(2, 2)
fresh.load_state_dict(weights, strict=False)  # cause
