"""What a model adds to its network: the orientation search, rejection of unknown shapes, and size."""
