"""Checkpoints and atomic file storage."""
