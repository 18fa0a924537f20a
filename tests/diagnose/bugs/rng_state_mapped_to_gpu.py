# kind: must-be-on-cpu
# after: https://github.com/lanl/hippynn/pull/12
import io

import torch
from torch import nn


def restore(file, model, device):
    state = torch.load(file, map_location=device)  # cause
    model.load_state_dict(state["model"])
    torch.random.set_rng_state(state["rng"])


model, file = nn.Linear(2, 2).cuda(), io.BytesIO()
torch.save({"model": model.state_dict(), "rng": torch.get_rng_state()}, file)
file.seek(0)
restore(file, model, torch.device("cuda", 0))
