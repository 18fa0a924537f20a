# kind: factory-without-device
import sys

import torch

try:
    offset = torch.ones(2)  # cause
    torch.ones(2).cuda() + offset
except RuntimeError as error:
    print(error)
    sys.exit(1)
