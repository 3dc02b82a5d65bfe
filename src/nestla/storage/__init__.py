"""Saved models and posteriors: numeric arrays and versioned JSON, which can run no code."""
