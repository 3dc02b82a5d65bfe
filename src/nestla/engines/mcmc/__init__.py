"""Sampling, and the diagnostics of draws. Only `target` knows what a model is."""
