"""Binds the description of a model to a table, which gives the problem that the engines solve."""
