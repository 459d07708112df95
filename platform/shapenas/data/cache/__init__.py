"""The content-addressed cache of network inputs."""
