"""The primitive layers, as plain torch modules. They know nothing of backends or search spaces."""
