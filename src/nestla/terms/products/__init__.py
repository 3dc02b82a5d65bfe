"""This package forms Kronecker products of effects, for `group=` and for space-time interactions."""
