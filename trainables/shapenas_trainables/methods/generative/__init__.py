"""Layer-wise generative pretraining of a sigmoid voxel network, as in 3D ShapeNets (Wu et al., 2015)."""
