"""The log-likelihood as a function of the coefficients, for each way in which rows depend on each other."""
