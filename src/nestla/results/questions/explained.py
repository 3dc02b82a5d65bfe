"""This module computes R² and intraclass correlations (Nakagawa, Johnson and Schielzeth 2017)."""

from itertools import combinations_with_replacement

import numpy as np
from scipy.special import ndtr

from nestla.data.source import Spread
from nestla.data.table import Table
from nestla.engines.fitting.fit import Explained, Fit
from nestla.errors import ModelValidationError
from nestla.families.base import Observations
from nestla.families.curves import CurveFamily
from nestla.model.response import observe
from nestla.model.structure import offsets
from nestla.numerics.arrays import Floats
from nestla.numerics.calculus.jet import Jet
from nestla.results.effects.spread import population_variance
from nestla.results.prediction.new_response import NewResponses
from nestla.results.prediction.predictors import Predictors, predict_complete

# The variance of the error of a latent variable, which a threshold turns into a category
_LATENT_VARIANCES = {"logit": np.pi**2 / 3, "probit": 1.0, "cloglog": np.pi**2 / 6}
# A response's variance is summed over its quantiles at these normal scores. More give a count's variance more digits.
_SCORES = np.linspace(-6, 6, 601)
_MOST_STEPS = 50  # of Newton's method for the null model, which needs about four
_TOLERANCE = 1e-6  # of those steps, in standard errors; the deviance's error is its square


def explained(fit: Fit, table: Table) -> Explained:
    """Return the shares of the variance, on the scale of the link, and of the deviance in some rows."""
    family, structure = fit.family, fit.structure
    if isinstance(family, CurveFamily) or family.plain is not family:
        raise ModelValidationError(
            f"A {structure.response.model_class} model has no residual variance on the scale of its predictor, so it "
            "has no R² or intraclass correlation."
        )
    rows, theta = observe(structure.description, table), fit.weights @ fit.thetas
    counts = np.broadcast_to(rows.frequency, len(table))
    random = [placed for placed in structure.blocks if placed.block.is_random]

    def predictors(of: Fit) -> Floats:
        return np.tensordot(fit.weights, of.map_mixture(lambda own: predict_complete(own, table, False).mean), 1)

    eta, offset = predictors(fit), offsets(structure.description, table)[0]
    fixed = Spread.of(predictors(fit.without([p.block.name for p in random]))[0] - offset, counts).variance
    groups: dict[str, float] = {}
    for placed in (placed for placed in random if not placed.predictor):
        variances = np.broadcast_to(population_variance(fit, placed, table, theta), len(table))
        groups[placed.block.grouping] = groups.get(placed.block.grouping, 0) + float(counts @ variances / counts.sum())
    between, noise = sum(groups.values()), _noise_variance(fit, rows, eta, counts / counts.sum(), theta)
    r_squared = {
        "marginal": fixed / (fixed + between + noise),
        "conditional": (fixed + between) / (fixed + between + noise),
        "deviance": _deviance_explained(fit, rows, eta, offset, counts, theta),
    }
    return Explained(r_squared, {name: variance / (between + noise) for name, variance in groups.items()})


def _noise_variance(fit: Fit, rows: Observations, eta: Floats, shares: Floats, theta: Floats) -> float:
    """Return the variance of a typical response on the scale of the link.

    That of a category is its latent error's. Under the log link it is the lognormal approximation, and under any other
    it is by the delta method.
    """
    family, link = fit.family, fit.family.link_function
    if family.support.is_discrete and family.link in _LATENT_VARIANCES:
        return _LATENT_VARIANCES[family.link]
    centre, ones = eta @ shares, np.ones(_SCORES.size)
    spreads = np.square(eta - centre[:, None]) @ shares  # Each further predictor varies as it does over the rows.
    centre[0], spreads[0] = link.eta(link.mean(eta[0]) @ shares), 0
    forms = {(k, m): ones * spreads[k] * (k == m) for k, m in combinations_with_replacement(range(len(eta)), 2)}
    typical = Observations(np.nan * ones, weight=1 / float(np.sum(shares / rows.weight)))
    responses = NewResponses.of(fit.structure.response, theta, typical, Predictors(centre[:, None] * ones, forms))
    y, weights = responses.quantile(ndtr(_SCORES)), np.exp(-0.5 * _SCORES**2)
    mean = np.asarray(np.average(y, weights=weights))
    variance = np.average(np.square(y - mean), weights=weights) / link.mean(Jet.variable(link.eta(mean), 0, 1))[0] ** 2
    return float(np.log1p(variance) if family.link == "log" else variance)


def _deviance_explained(
    fit: Fit, rows: Observations, eta: Floats, offset: Floats, counts: Floats, theta: Floats
) -> float:
    """Return the share that is explained of the deviance of a constant and the offset, at the same dispersions."""
    response, null = fit.structure.response, eta.copy()
    null[0] = offset + np.average(eta[0] - offset, weights=counts)
    for _ in range(_MOST_STEPS):
        density = response.log_density(rows, null, theta, 2)
        score, information = np.sum(counts * density[0]), np.sum(counts * np.abs(density[0, 0]))
        null[0] += np.clip(score / information, -fit.structure.main_unit, fit.structure.main_unit)
        if score**2 <= _TOLERANCE**2 * information:
            break
    auxiliaries = response.auxiliaries(eta, theta)
    fitted, whole = (counts @ fit.family.deviance(rows, each[0], *auxiliaries) for each in (eta, null))
    return float(1 - fitted / whole) if whole > 0 else 0.0
