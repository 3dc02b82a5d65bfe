"""The Pareto diagnostic for the tail of importance ratios (Vehtari et al. 2024)."""

import math

import numpy as np
from scipy.special import softmax

from nestla.numerics.arrays import Floats


def pareto_shape(log_ratios: Floats) -> float:
    """Return the shape k of a generalised Pareto fit to the largest ratios. Above 0.7 the ratios are unreliable."""
    ranked = np.sort(np.nan_to_num(log_ratios, nan=-np.inf, neginf=-np.inf))
    ranked -= ranked[-1]
    if ranked[0] > -1e-8:
        return -math.inf
    threshold = max(ranked[-1 - math.ceil(min(ranked.size / 5, 3 * math.sqrt(ranked.size)))], -700)
    excess = np.exp(ranked[ranked > threshold]) - math.exp(threshold)
    if excess.size < 5:
        return math.inf
    # Zhang and Stephens (2009): the posterior mean of -k/σ, over a grid of its prior's quantiles.
    points = 30 + math.isqrt(excess.size)
    quartile = excess[int(excess.size / 4 + 0.5) - 1]
    rates = 1 / excess[-1] + (1 - np.sqrt(points / (np.arange(points) + 0.5))) / (3 * quartile)
    shapes = np.log1p(-np.outer(rates, excess)).mean(axis=1)
    rate = rates @ softmax(excess.size * (np.log(-rates / shapes) - shapes - 1))
    # Ten pseudo-observations at ½ stabilise the estimate from a short tail.
    return float((np.log1p(-rate * excess).sum() + 10 * 0.5) / (excess.size + 10))
