"""Datasets: discovery, caching and splitting."""
