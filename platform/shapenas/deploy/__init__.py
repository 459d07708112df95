"""Export, inference, evaluation and serving of trained models."""
