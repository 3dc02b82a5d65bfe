"""This package multiplies effects by a covariate, for `by=`, or by each other, for `group=` and `spacetime`."""
