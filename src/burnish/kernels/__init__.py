"""Triton kernels. Only the CUDA builds of torch bring Triton, so import these modules where a GPU needs them."""
