"""Run multi-GPU PyTorch programs without a GPU, and find the line that would fail on one."""
