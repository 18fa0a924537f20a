# kind: must-be-on-cpu
import io

import torch

file = io.BytesIO()
torch.save({"rng": torch.cuda.get_rng_state_all()}, file)
file.seek(0)
torch.ones(1).cuda()
saved = torch.load(file, map_location="cuda")  # cause
torch.cuda.set_rng_state_all(saved["rng"])
