"""This package predicts for rows of a table: linear predictors, means, new responses and survival curves."""
