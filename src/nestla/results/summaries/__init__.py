"""Summaries as fields, text and HTML."""
