"""How well a model fits: residuals, checks and comparisons."""
