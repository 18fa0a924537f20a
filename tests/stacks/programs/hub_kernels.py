"""A model keeps its own code in the place of Hub kernels. Asking for one outright is refused."""

import kernels
import pytest
import torch


@kernels.use_kernel_forward_from_hub("Double")
class Double(torch.nn.Module):
    def forward(self, x):
        return x * 2


mapping = {"Double": {"cuda": kernels.LayerRepository("example/double", layer_name="Double", revision="main")}}
with kernels.use_kernel_mapping(mapping):
    layer = kernels.kernelize(Double(), mode=kernels.Mode.INFERENCE, device="cuda")
assert layer(torch.ones(1, device="cuda")).item() == 2
with pytest.raises(RuntimeError, match="Hub kernel example/double"):
    kernels.get_kernel("example/double")  # finding: unsupported
print("finished")
