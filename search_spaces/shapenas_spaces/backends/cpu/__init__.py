"""The CPU backend: float32 kernels compiled with numba.

The feature maps of a search are small, down to 2×2, and have few channels, but a batch holds many images.
With the image axis innermost in memory, every inner loop is long and contiguous for any kernel size and
stride. Torch's own kernels do not support this layout.
"""
