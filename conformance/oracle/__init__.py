"""The oracle: PyTorch's real CUDA build, over a stub runtime whose kernels do nothing.

It shows all that PyTorch decides on the host, and which kernel launches exceed CUDA's grid. It computes nothing, so it
shows no value, no device-side assert and no refusal made inside cuBLAS, cuDNN or NCCL.

    ORACLE_GPUS=2  ORACLE_MEMORY_MIB=16384  ORACLE_CAPABILITY=80
    ORACLE_LARGE=1 drops copies and fills of 1 MiB or more, so that tensors may be far larger than the host's memory.
"""
