"""Another package's operators run with their CPU kernels, forward and backward, and check devices."""

import pytest
import torch
from torchvision import ops

boxes, scores = torch.tensor([[0.0, 0, 4, 4], [0, 0, 4, 5], [5, 5, 8, 8]]), torch.tensor([0.5, 0.9, 0.1])
kept = ops.nms(boxes.to("cuda:1"), scores.to("cuda:1"), 0.5)
assert kept.get_device() == 1 and kept.tolist() == [1, 2]
image = torch.randn(1, 2, 8, 8, requires_grad=True)
pooled = [ops.roi_align(image.to(device), [boxes.to(device)], 2).square().sum() for device in ("cuda:1", "cpu")]
torch.testing.assert_close(*(torch.autograd.grad(each, image) for each in pooled))
with pytest.raises(RuntimeError, match="device"):
    ops.nms(boxes.cuda(), scores, 0.5)
print("finished")
