"""Sparse symmetric linear algebra, which does not depend on any model."""
