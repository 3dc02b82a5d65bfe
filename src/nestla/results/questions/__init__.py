"""These modules answer the questions that a paper asks: tests of terms, marginal means, averages and R²."""
