"""Logging, password redaction and text decoding."""
