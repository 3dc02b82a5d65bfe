"""The path from which pyLGM's manual imports the weights of a lag kernel."""

from nestla.terms.temporal.lag_kernels import midas_weights

__all__ = ["midas_weights"]
