"""The stability report: its tables, statistics, figures and HTML page."""
