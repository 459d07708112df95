"""Parsers of point clouds."""
