"""Search methods, baselines and their registry."""
