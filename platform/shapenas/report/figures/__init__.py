"""The figures of the report and of MLflow runs, as SVG text."""
