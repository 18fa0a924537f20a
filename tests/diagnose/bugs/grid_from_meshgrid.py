# kind: factory-without-device

import torch
import torch.nn.functional as F


def base_grid(height, width):
    rows = torch.linspace(-1, 1, height)  # cause
    columns = torch.linspace(-1, 1, width)  # cause
    y, x = torch.meshgrid(rows, columns, indexing="ij")
    return torch.stack((x, y), dim=-1)[None].repeat(2, 1, 1, 1)


images = torch.rand(2, 1, 4, 4).cuda()
F.grid_sample(images, base_grid(4, 4), align_corners=True)
