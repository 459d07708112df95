"""Search jobs, training jobs and the runner that executes them."""
