# kind: factory-without-device

import torch


def sequence_mask(lengths, longest=None):
    longest = longest or int(lengths.max())
    return torch.arange(longest)[None, :] < lengths[:, None]  # cause


sequence_mask(torch.tensor([2, 3]).cuda())
