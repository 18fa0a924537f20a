# kind: factory-without-device
import importlib
import os
import sys
import tempfile

import torch

with tempfile.TemporaryDirectory() as folder:
    sys.path.insert(0, folder)
    with open(os.path.join(folder, "generated.py"), "w") as file:
        file.write("def shift(x, offset):\n    return x + offset\n")
    generated = importlib.import_module("generated")
offset = torch.ones(2)  # cause
generated.shift(torch.ones(2).cuda(), offset)
