"""This package runs the stages of a fit, and defines the `Fit` that both the formula and declarative APIs wrap."""
