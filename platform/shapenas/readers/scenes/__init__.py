"""Parsers of formats that place meshes in a scene graph."""
