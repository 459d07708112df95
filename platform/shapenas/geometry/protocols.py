"""Names and constants of the input protocols. Importing this module does not import numba."""

from typing import Literal

# "adaptive" is su2018 or voxnet, except that long and thin shapes stay visible. The others are as published.
ViewProtocol = Literal["adaptive", "su2018", "su2015"]
VoxelProtocol = Literal["adaptive", "voxnet", "shapenets"]

# 3D ShapeNets fits a shape into 24³ voxels and pads each side with 3.
GRID_SIZE = 30
FITTED_GRID_SIZE = 24
