"""This package presents a fit to users, through the formula API's `Model` and the declarative API's results."""
