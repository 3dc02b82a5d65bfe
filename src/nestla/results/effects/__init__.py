"""This package estimates the effect of each term, and contrasts between predictions."""
