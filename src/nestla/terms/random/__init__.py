"""This package holds the effects that are independent between groups."""
