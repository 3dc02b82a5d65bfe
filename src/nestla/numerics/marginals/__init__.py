"""Marginal distributions of single elements, which do not depend on any model."""
