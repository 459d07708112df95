"""The files and databases that store a study."""
