"""Discovery of labelled files in directories, archives and tables."""
