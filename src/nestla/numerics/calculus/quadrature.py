"""Quadrature rules for a standard normal variable or vector. Each returns nodes and the logs of their weights."""

from functools import cache
from itertools import product

import numpy as np
from scipy.special import ndtri

from nestla.numerics.arrays import Floats


@cache
def normal_nodes(count: int) -> tuple[Floats, Floats]:
    """Return the Gauss-Hermite rule for a standard normal, as two arrays of shape (count,)."""
    nodes, weights = np.polynomial.hermite_e.hermegauss(count)
    return nodes, np.log(weights / weights.sum())


def product_rule(count: int, size: int) -> tuple[Floats, Floats]:
    """Return the product rule with `count` nodes on each axis. The nodes have shape (count ** size, size)."""
    nodes, log_weights = (np.array(list(product(each, repeat=size))) for each in normal_nodes(count))
    return nodes, log_weights.sum(axis=1)


def scattered_rule(count: int, size: int) -> tuple[Floats, Floats]:
    """Return a quasi-Monte Carlo rule with the exact mean and covariance. The nodes have shape (count, size)."""
    nodes = ndtri(even_points(count, size))
    whitening = np.linalg.inv(np.linalg.cholesky(nodes.T @ nodes / count))
    return nodes @ whitening.T, np.full(count, -np.log(count))


def even_points(count: int, size: int) -> Floats:
    """Return an antithetic Kronecker sequence in the unit cube, (count, size), from the square roots of primes."""
    numbers = np.arange(2, 20 * size + 20)
    primes = numbers[(numbers[:, None] % numbers == 0).sum(axis=1) == 1][:size]
    half = np.arange(1, count // 2 + 1)[:, None] * np.sqrt(primes) % 1
    return np.stack([half, 1 - half], axis=1).reshape(count, size)


def normalised(log_weights: Floats) -> tuple[Floats, Floats]:
    """Return weights that sum to 1 down each column of a (q, n) array, and the log of each column's total."""
    top = log_weights.max(axis=0)
    weights = log_weights - np.where(np.isfinite(top), top, 0)
    total = np.exp(weights, out=weights).sum(axis=0)
    return np.divide(weights, total, out=weights), top + np.log(total)
