"""Sampling, and the diagnostics of draws. `nuts` and `trajectory` know nothing of a model."""
