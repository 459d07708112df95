"""Checks every GPU path and measures the speed targets. See docs/how-to/use-a-gpu.md."""
