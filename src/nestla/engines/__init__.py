"""The three engines (REML, integration over the hyperparameters, and NUTS), and the stages of a fit."""
