"""Hyperparameters, both as users declare them and in the working coordinates of the engines."""
