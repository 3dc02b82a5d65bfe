"""This package holds the fixed effects."""
