"""This package draws from a fitted model's posterior, and predicts and simulates from the draws."""
