"""Integration over the hyperparameters, after Rue, Martino and Chopin (2009)."""
