# kind: must-be-on-cpu
import io

import torch


class Shuffler:
    def __init__(self):
        self.generator = torch.Generator()

    def restore(self, state):
        self.generator.set_state(state["generator"])


file, shuffler = io.BytesIO(), Shuffler()
torch.save({"generator": shuffler.generator.get_state()}, file)
file.seek(0)
shuffler.restore(torch.load(file, map_location="cuda:0"))  # cause
