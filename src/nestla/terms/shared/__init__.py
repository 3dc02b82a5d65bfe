"""This package holds the terms whose coefficients another predictor or another response shares."""
