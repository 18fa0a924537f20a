# kind: device-assert

import torch


def mask_prompt(tokens, length):
    labels = tokens.clone()
    labels[:, :length] = -100  # cause
    return labels


def log_chance(logits, labels):
    return logits.log_softmax(-1).gather(2, labels.unsqueeze(2)).sum()  # cause


labels = mask_prompt(torch.randint(9, (2, 5)), 2).cuda()
print(log_chance(torch.randn(2, 5, 9).cuda(), labels).item())
