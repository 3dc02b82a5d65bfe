"""The Laplace step, and REML: the search for the hyperparameters that maximise its evidence."""
