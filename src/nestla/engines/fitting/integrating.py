"""This module turns a fit at the optimised hyperparameters into one that integrates over them."""

from collections.abc import Iterator
from contextlib import nullcontext

import numpy as np

from nestla.arguments import check_choice
from nestla.data.source import Source
from nestla.data.table import Table
from nestla.engines.fitting.conflict import conflicts
from nestla.engines.fitting.fit import Fit
from nestla.engines.fitting.integrated import STRATEGIES, HyperMixture, IntegratedFit, is_tiny
from nestla.engines.inla.integration import Integral, integrate, quantiles
from nestla.engines.laplace.newton import gaussian_mode
from nestla.engines.laplace.reml import funnel_free_objective
from nestla.errors import ModelValidationError, UnsupportedEngineError
from nestla.families.base import Family
from nestla.model.problem import Problem
from nestla.model.structure import Structure
from nestla.numerics.arrays import Floats
from nestla.numerics.runtime.threads import running

# The zone beside a bound is this share of θ's range. A wider one is less noisy, and catches mass that is not cut off.
_EDGE_SHARE = 0.05
# A longer range of θ counts as this long, so that the zone stays near the bound.
_LONGEST_RANGE = 14
# A bound is active if that zone holds this share of what a flat density would put there. Less gives more warnings.
_ACTIVE_SHARE = 0.25


def choose_strategy(hyperparameters: object, strategy: str | None = None) -> str | None:
    """Return the strategy for the latent marginals, or None if the hyperparameters are to be optimised."""
    check_choice(hyperparameters, "hyperparameters", ("optimize", "integrate"))
    check_choice(strategy, "latent_strategy", (None, *STRATEGIES))
    if hyperparameters == "integrate":
        return strategy or "simplified_laplace"
    if strategy not in (None, "gaussian"):
        raise ModelValidationError(f"latent_strategy={strategy!r} needs hyperparameters='integrate'.")
    return None


def integral_from(estimate: Fit, problem: Problem) -> Integral:
    """Explore the hyperparameters' posterior, starting from the optimised fit `estimate`."""
    record, mode = estimate.record, estimate.mode
    # Under separation a predictor's posterior is too wide for the quadrature of expectation propagation.
    return integrate(funnel_free_objective(problem), mode, record.at_boundary, can_propagate=not record.separation)


def integrated(estimate: Fit, problem: Problem, strategy: str) -> IntegratedFit:
    """Return the fit that integrates over the hyperparameters, starting from the optimised fit `estimate`."""
    with running(1) if is_tiny(problem) else nullcontext():
        integral = integral_from(estimate, problem)
    conditionals, components = integral.conditionals, integral.components
    quadratics = [component.quadratic for component in components]
    if strategy == "gaussian":
        quadratics = [conditionals.laplace(component.theta).point.quadratic for component in components]
    names = [problem.parameters[j].name for j in integral.prior.free]
    mixture = HyperMixture(
        integral.design.weights,
        np.array([component.theta for component in components]),
        quadratics,
        integral.log_marginal_likelihood,
        _reported_quantiles(problem.structure, integral),
        strategy,
        {name: density.text for name, density in zip(names, integral.prior.densities, strict=True)},
        {name: estimate.hyperparameters[name] if estimate.record.evaluations else np.nan for name in names},
        _active_bounds(problem, integral),
    )
    center = conditionals.center
    record = estimate.record._replace(at_boundary=np.zeros(center.theta.size, dtype=bool), is_exact_optimum=True)
    quadratic = center.quadratic._replace(value=conditionals.mode.point.quadratic.value)  # a true log-likelihood
    mode = gaussian_mode(problem, quadratic, center.theta)
    record = record._replace(warnings=(*conflicts(Fit(mode, record), integral),))
    return IntegratedFit(mode, record, mixture, center.sites)


def _reported_quantiles(structure: Structure, integral: Integral) -> Floats:
    """Return the marginal quantiles of the reported θ, with a row for each normal score."""
    prior, sample, weights = integral.prior, integral.sample, integral.design.sample_weights
    found, thetas = prior.theta(quantiles(sample, weights)), prior.theta(sample)
    reported = structure.reported_thetas(thetas)
    changed = prior.free[(reported != thetas).any(axis=0)[prior.free]]
    found[:, changed] = quantiles(reported[:, changed], weights)
    return found


def _active_bounds(problem: Problem, integral: Integral) -> list[str]:
    """Return the names of the hyperparameters with much posterior mass beside a bound that the user set."""
    prior, weights, active = integral.prior, integral.design.sample_weights, []
    for j, theta, low, high in zip(
        prior.free, prior.theta(integral.sample)[:, prior.free].T, prior.low, prior.high, strict=True
    ):
        parameter = problem.parameters[j]
        bounds = parameter.given_limits if parameter.prior else parameter.uniform_over or parameter.given_limits
        zone = _EDGE_SHARE * min(high - low, _LONGEST_RANGE)
        if any(weights @ (abs(theta - b) < zone) > _EDGE_SHARE * _ACTIVE_SHARE for b in bounds):
            active.append(parameter.name)
    return sorted(active)


def bounds_that_shape(fit: IntegratedFit) -> Iterator[str]:
    """Yield a warning for each hyperparameter whose posterior a bound cuts off."""
    for name in fit.mixture.active_bounds:
        yield f"The posterior of '{name}' runs up against a bound, which so shapes it. Widen that, or give it a prior."


def require_integrable(rows: Source, family: Family | None) -> None:
    """Refuse to integrate rows on Spark's executors, unless the family is known to be least squares.

    Any other family would need numbers kept for each row. `family` is None if it has not been chosen yet.
    """
    if not (isinstance(rows, Table) or (family and family.is_least_squares)):
        raise UnsupportedEngineError(
            "hyperparameters='integrate' works on Spark's executors only for a Gaussian family that is named, with the "
            "identity link and no noise_formula: any other needs hundreds of passes over the rows. Use 'optimize', "
            "which with so many rows gives nearly the same answer, or raise max_driver_rows to fit on the driver."
        )
