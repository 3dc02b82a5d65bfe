"""This package draws figures. It is imported only when one is asked for, since Matplotlib is optional."""
