"""This package measures how well a model fits, by residuals, tests and information criteria."""
