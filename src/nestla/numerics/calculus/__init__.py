"""Derivatives by truncated Taylor arithmetic, so that a formula is written only once."""
