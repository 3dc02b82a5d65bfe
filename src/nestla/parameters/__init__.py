"""Hyperparameters: as users declare them, and as the engines move them."""
