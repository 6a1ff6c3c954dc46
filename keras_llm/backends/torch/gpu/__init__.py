"""Torch on a GPU: kernels in Triton, and when a step calls them."""
