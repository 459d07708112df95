"""Metrics and calibration of trained networks."""
