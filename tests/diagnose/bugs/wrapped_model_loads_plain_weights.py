# kind: wrapper-prefix

from torch import nn

weights = nn.Linear(2, 2).state_dict()
model = nn.DataParallel(nn.Linear(2, 2).cuda())  # cause
model.load_state_dict(weights)  # cause
