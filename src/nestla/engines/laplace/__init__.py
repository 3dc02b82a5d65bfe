"""Laplace's approximation to the marginal likelihood, and the search for the hyperparameters that maximise it."""
