"""This module rebuilds a fit from its structure and its sums, without rows, for loading and for Spark's executors."""

from dataclasses import replace

from nestla.engines.fitting.fit import Fit, FitRecord
from nestla.engines.fitting.integrated import HyperMixture, IntegratedFit
from nestla.engines.fitting.submodels import JointFit, SubmodelFit
from nestla.engines.laplace.newton import gaussian_mode
from nestla.engines.likelihoods.base import QuadraticApproximation
from nestla.model.problem import System
from nestla.numerics.arrays import Floats
from nestla.numerics.runtime.threads import running


def fit_from_sums(
    system: System,
    quadratic: QuadraticApproximation,
    theta: Floats,
    iterations: int,
    correction: float,
    record: FitRecord,
    mixture: HyperMixture | None,
) -> Fit:
    """Return the fit whose likelihood is `quadratic`, at `theta` (m,). Its factor is computed afresh."""
    with running(None):
        mode = replace(gaussian_mode(system, quadratic, theta), iterations=iterations, correction=correction)
    return IntegratedFit(mode, record, mixture) if mixture else Fit(mode, record)


def detached(fit: Fit, threads: int | None) -> Fit:
    """Return a copy of a fit that holds no rows. Unlike a saved one, it keeps the user's own functions and priors."""
    if isinstance(fit, SubmodelFit):
        shares = {name: own._replace(system=_system(own.system), rows=None) for name, own in fit.joint.shares.items()}
        own = JointFit(detached(fit.whole, threads), shares).submodels[fit.name]
        own.deviance = fit.deviance
        return own
    problem, mixture = fit.problem, fit.mixture if isinstance(fit, IntegratedFit) else None
    system, mode = _system(problem), fit.mode
    light = fit_from_sums(
        system, mode.point.quadratic, fit.theta, mode.iterations, mode.correction, fit.record, mixture
    )
    light.deviance, light.trace, light.maximum, light.threads = fit.deviance, fit.trace, fit.maximum, threads
    if isinstance(fit, IntegratedFit) and isinstance(light, IntegratedFit):
        light.label_thirds = fit.label_thirds
    return light


def _system(problem: System) -> System:
    with running(None):
        return System(problem.structure, problem.pattern, problem.aliasing, problem.totals)
