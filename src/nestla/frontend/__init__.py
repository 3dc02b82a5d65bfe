"""This package holds the two ways to state a model: `fit` with a formula, and the declarative `LGM`."""
