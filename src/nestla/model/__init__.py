"""From the description of a model and a table to the problem that the engines solve."""
