"""This package builds summaries as fields, text and HTML."""
