# kind: parameter-lost

import torch


def start(content, device):
    image = content.clone().requires_grad_(True).to(device)  # cause
    return image


optimizer = torch.optim.Adam([start(torch.rand(1, 3, 4, 4), "cuda")], lr=0.1)
