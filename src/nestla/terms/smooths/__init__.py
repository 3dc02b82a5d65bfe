"""This package holds penalised splines, and the monotone splines of shapes, baselines and links."""
