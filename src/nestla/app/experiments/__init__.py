"""Comparing models by their forecasts from a series of origins."""
