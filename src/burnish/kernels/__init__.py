"""Fast paths, each beside its plain twin. `selection` chooses between the two.

Only the CUDA builds of torch bring Triton, so import `grouped_matmul` and `paged_attention` where a GPU needs them.
"""
