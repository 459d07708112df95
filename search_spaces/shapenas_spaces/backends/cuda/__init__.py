"""The CUDA backends: dense convolutions for tensor cores, and Triton kernels for batch normalisation."""
