"""The voxel space of the beam search of Xu and Todorovic (2016)."""
