"""STEP and IGES, tessellated by OpenCASCADE in a worker process."""
