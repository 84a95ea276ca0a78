"""The Triton kernels, for NVIDIA and AMD GPUs. Only `select_kernels` imports them."""
