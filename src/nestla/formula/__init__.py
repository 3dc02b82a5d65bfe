"""This package parses formulas, expands their terms, and evaluates arithmetic on columns."""
