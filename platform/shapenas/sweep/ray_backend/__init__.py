"""Ray clusters, their resources and their file access."""
