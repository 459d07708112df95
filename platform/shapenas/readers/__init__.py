"""Parsers of 3D file formats."""
