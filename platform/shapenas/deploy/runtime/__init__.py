"""Runs a trained network in torch or in ONNX Runtime."""
