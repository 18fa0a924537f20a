# kind: factory-without-device

import numpy as np
import torch
from torch import nn

torch.set_default_device("cuda")  # cause
model = nn.Linear(4, 2)
rows = torch.from_numpy(np.ones((2, 4), dtype=np.float32))  # cause
model(rows)
