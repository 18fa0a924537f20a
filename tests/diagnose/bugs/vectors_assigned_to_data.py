# kind: layer-replaced

import numpy as np
import torch
from torch import nn


def load_vectors(layer, vectors):
    layer.weight.data = torch.from_numpy(vectors)  # cause


model = nn.Sequential(nn.Embedding(10, 4), nn.Linear(4, 2)).cuda()
load_vectors(model[0], np.ones((10, 4), dtype=np.float32))
model(torch.randint(10, (3,)).cuda())
