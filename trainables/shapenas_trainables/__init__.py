"""Search methods, training and evaluation of architectures."""
