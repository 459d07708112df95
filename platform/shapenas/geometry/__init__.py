"""Triangle meshes, pose alignment, rendering and voxelization."""
