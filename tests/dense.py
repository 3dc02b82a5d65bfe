"""Dense constructions of priors, and the exact posterior that follows from one."""

import numpy as np
import pandas as pd
from numpy.testing import assert_allclose
from scipy import linalg, stats
from scipy.sparse.csgraph import connected_components

from nestla import LGM, Gaussian

NOISE = 0.5


def lattice(rows, cols):
    """The adjacency matrix of a grid with one diagonal in each square."""
    down, right = np.eye(rows, k=1), np.eye(cols, k=1)
    links = np.kron(down, np.eye(cols)) + np.kron(np.eye(rows), right) + np.kron(down, right)
    return links + links.T


def pseudo_inverse(structure, scale=False):
    covariance = np.linalg.pinv(structure, 1e-10, hermitian=True)
    return covariance / stats.gmean(covariance.diagonal()) if scale else covariance


def besag_covariance(weights, scale=True):
    covariance, (count, component) = np.eye(len(weights)), connected_components(weights)
    for nodes in (np.ix_(component == k, component == k) for k in range(count) if (component == k).sum() > 1):
        covariance[nodes] = pseudo_inverse(np.diag(weights[nodes].sum(axis=1)) - weights[nodes], scale)
    return covariance


def walk_covariance(size, order, scale=False):
    differences = np.diff(np.eye(size), order, axis=0)
    return pseudo_inverse(differences.T @ differences, scale)


def ar1_covariance(size, rho):
    return linalg.toeplitz(rho ** np.arange(size))


def assert_has_prior(effect, elements, covariance, design=None):
    """`elements` has a row for each, in order, unless there is a `design`. Some are seen twice."""
    rng = np.random.default_rng(0)
    frame = pd.DataFrame(elements)
    if design is None:
        rows = np.append(np.arange(len(frame)), rng.integers(len(frame), size=9))
        frame, design = frame.iloc[rows], np.eye(len(frame))[rows]
    frame = frame.assign(y=rng.normal(size=len(frame)))
    result = LGM("y", Gaussian(NOISE), effect).fit(frame)
    marginal = design @ covariance @ design.T + NOISE**2 * np.eye(len(frame))
    gain = np.linalg.solve(marginal, design @ covariance).T
    mean, posterior = gain @ frame.y, covariance - gain @ design @ covariance
    assert_allclose(result.log_marginal_likelihood, stats.multivariate_normal(cov=marginal).logpdf(frame.y), rtol=1e-9)
    assert_allclose(result.mean, mean, atol=1e-9)
    assert_allclose(result.covariance, posterior, atol=1e-9)
    assert_allclose(result.latent_marginals().variance, posterior.diagonal(), atol=1e-9)
    assert_allclose(result.predictive_mean, design @ mean, atol=1e-9)
    assert_allclose(result.predictive_variance, (design @ posterior * design).sum(axis=1), atol=1e-9)
    return result
