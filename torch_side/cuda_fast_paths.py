"""The feature flag for fused kernels, batched clipping and pinned staging buffers on CUDA."""

enabled = False
"""Whether to use the fast paths. Only `tests/gpu` (not yet run on a GPU) and the benchmark do."""
