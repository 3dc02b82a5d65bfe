"""Draws from a fitted model, and what can be made of them."""
