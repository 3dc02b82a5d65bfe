"""What a fit says of rows: predictors, means, new responses and survival curves."""
