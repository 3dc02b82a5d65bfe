"""The normal priors by which a fit approximates scale mixtures of normals, such as the horseshoe.

A coefficient's cavity is its posterior without its own prior, as in expectation propagation (Minka 2001). Given that,
its local variance is integrated out on a grid. It then gets the normal prior, with the same centre, that gives the same
posterior mean. Unlike a site that matched the variance too, that is always a proper prior.
"""

from typing import NamedTuple

import numpy as np
from scipy.special import logsumexp, softmax

from nestla.engines.laplace.newton import Mode, gaussian_mode
from nestla.model.local_variances import LocalVariances
from nestla.model.problem import Problem
from nestla.numerics.arrays import Floats
from nestla.priors import ScaleMixturePrior

# The grid of log variances. A finer one follows a prior that the data contradict more closely, and is slower.
_LOG_VARIANCES = np.linspace(-40, 50, 601)
_GLOBAL_LOG_VARIANCES = np.linspace(-24, 24, 97)  # finer would matter only with thousands of coefficients
_SWEEPS = 12  # for each search for θ; more save searches, but trust the quadratic approximation further
_DAMPING = 0.6  # the share of an update that is taken; more is quicker, until correlated coefficients oscillate
_LONGEST_STEP = 3.0  # in a log variance; longer steps free a large coefficient sooner, and overshoot more often
_SETTLED = 0.01  # the change in a posterior mean or sd, in sds, at which to stop; less takes more searches
_LEAST_INFORMATION = 1e-10  # a cavity's precision is lost to rounding below this share of the prior's


class _Matched(NamedTuple):
    variances: Floats  # (d,), of the normal priors that give the posterior means
    log_gain: float


def with_matched_priors(problem: Problem, mode: Mode) -> Problem | None:
    """Return the problem with normal priors that are nearer to its scale mixtures, or None if it needs no others."""
    if not (local := LocalVariances(problem)):
        return None
    quadratic, variances = mode.point.quadratic, local.fitted
    for sweep in range(_SWEEPS):
        prior = local.prior_at(mode.theta, variances)
        here = gaussian_mode(problem, quadratic, mode.theta, prior=prior)
        means, spreads = local.rows @ here.x, local.posterior_variances(here.covariance)
        precisions = np.maximum(1 / spreads - 1 / variances, _LEAST_INFORMATION / variances)
        matched = [
            _matched(mixture.prior, precisions[own], (means / spreads)[own], variances[own])
            for mixture, own in zip(local.mixtures, local.slices, strict=True)
        ]
        wanted = np.concatenate([each.variances for each in matched])
        change = np.abs(1 / (spreads * (precisions + 1 / wanted)) - 1) * np.maximum(np.abs(means) / spreads**0.5, 0.5)
        is_settled = change.max() < _SETTLED
        if is_settled and not sweep and any(mixture.log_gain for mixture in local.mixtures):
            return None
        if is_settled or sweep == _SWEEPS - 1:
            break
        variances = variances * np.exp((_DAMPING * np.log(wanted / variances)).clip(-_LONGEST_STEP, _LONGEST_STEP))
    return problem.with_structure(local.structure_with(variances, [each.log_gain for each in matched]))


def _matched(prior: ScaleMixturePrior, precisions: Floats, shifts: Floats, variances: Floats) -> _Matched:
    """Match one mixture, whose cavities are exp(shift · β - precision · β² / 2). All arrays are (d,).

    The gain is over the normal priors that have the given `variances`.
    """

    def log_likelihoods(at: Floats) -> Floats:
        ratios = precisions[:, None] * at
        return np.asarray(0.5 * (np.square(shifts[:, None]) * at / (1 + ratios) - np.log1p(ratios)))

    grid = np.exp(_LOG_VARIANCES)
    weights, log_marginal = _posterior(prior, log_likelihoods(grid))
    shrinkage = weights / (1 + precisions[:, None] * grid)
    return _Matched(shrinkage @ grid / shrinkage.sum(axis=1), log_marginal - log_likelihoods(variances[:, None]).sum())


def _posterior(prior: ScaleMixturePrior, log_likelihoods: Floats) -> tuple[Floats, float]:
    """Return each variance's weights on the grid, and the log marginal likelihood. Both arrays are (d, grid)."""
    if not prior.has_global_variance:
        log_prior = prior.log_mixing(_LOG_VARIANCES)
        joint = log_likelihoods + (log_prior - logsumexp(log_prior))
        return softmax(joint, axis=1), float(logsumexp(joint, axis=1).sum())
    peaks = log_likelihoods.max(axis=1, keepdims=True)
    likelihoods = np.exp(log_likelihoods - peaks)
    given_global = softmax(prior.log_mixing(_LOG_VARIANCES - _GLOBAL_LOG_VARIANCES[:, None]), axis=1)
    marginals, log_prior = likelihoods @ given_global.T, prior.log_mixing(_GLOBAL_LOG_VARIANCES)
    joint = np.log(marginals).sum(axis=0) + log_prior - logsumexp(log_prior)
    return likelihoods * (softmax(joint) / marginals @ given_global), float(logsumexp(joint) + peaks.sum())
