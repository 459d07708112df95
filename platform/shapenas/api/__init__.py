"""The Python API, which the CLI calls. Each function imports its heavy libraries only when it is called."""
