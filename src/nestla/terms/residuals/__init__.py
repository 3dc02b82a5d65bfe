"""Gaussian residuals that are correlated within subjects, or whose standard deviations are known."""
