"""Sampling, and the diagnostics of draws. Only `target` and `joint_target` depend on a model."""
