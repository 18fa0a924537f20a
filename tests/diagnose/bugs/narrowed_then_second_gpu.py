# kind: invalid-ordinal
# gpus: 1
import argparse

import torch
from torch import nn

parser = argparse.ArgumentParser()
parser.add_argument("--gpu", type=int, default=1)  # cause
options = parser.parse_args([])
device = torch.device(f"cuda:{options.gpu}")  # cause
model = nn.Linear(2, 2).to(device)
