"""The formula language: its parser, its algebra of terms, and arithmetic on columns."""
