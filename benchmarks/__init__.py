"""Speed, measured against a plain baseline in the same run."""
