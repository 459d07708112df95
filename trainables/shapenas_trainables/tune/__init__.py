"""The Ray Tune trainable."""
