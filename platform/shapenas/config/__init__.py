"""Resolution and validation of study settings."""
