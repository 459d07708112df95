"""Cached data sets, batch loaders and augmentation."""
