"""This package holds the effects on a graph or a mesh."""
