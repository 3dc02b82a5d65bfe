"""Figures. Nothing here is imported until one is asked for, since Matplotlib is optional."""
