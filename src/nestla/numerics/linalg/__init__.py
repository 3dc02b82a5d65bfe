"""Sparse symmetric linear algebra. Nothing here knows what a model is."""
