"""The posterior as a mixture over the hyperparameters."""

from typing import NamedTuple

import numpy as np
import scipy
from scipy.special import ndtr

from nestla.engines.inla.conditional import Conditional, Conditionals
from nestla.engines.inla.hypermode import Axes, find_peak
from nestla.engines.inla.hyperprior import Hyperprior
from nestla.engines.inla.surrogate import IntegrationDesign, explore
from nestla.engines.laplace.newton import Mode
from nestla.engines.laplace.objective import Objective
from nestla.errors import InferenceError
from nestla.numerics.arrays import Floats, Mask
from nestla.numerics.runtime.progress import progress
from nestla.numerics.runtime.threads import parallel_map
from nestla.numerics.runtime.trace import record

_MOST_KEPT = 2**25  # numbers of cached Hessians; more memory saves computing the mixture's components again


class Integral(NamedTuple):
    prior: Hyperprior
    conditionals: Conditionals
    axes: Axes
    design: IntegrationDesign
    log_marginal_likelihood: float
    components: list[Conditional]  # one for each of `design.points`
    scores: Floats  # those of the `HyperPoint` at the posterior mode

    @property
    def sample(self) -> Floats:
        """Return a sample of u, (k, m), that follows the posterior under `design.sample_weights`."""
        return self.axes.u(self.design.sample)


def integrate(objective: Objective, estimate: Mode, at_boundary: Mask, can_propagate: bool) -> Integral:
    """Integrate over the hyperparameters, starting from `estimate`, the fit at their optimised values."""
    problem = objective.problem
    prior = Hyperprior(problem.structure)
    with problem.solver.threads(), progress("Integrating") as tick:
        if not prior.free.size:
            conditionals = Conditionals(objective, estimate, can_propagate)
            center, point, one = conditionals.center, np.zeros((1, 0)), np.ones(1)
            axes, design = (
                Axes(point[0], point[0], point[:0], point[0] > 0),
                IntegrationDesign(0.0, point, one, point, one),
            )
            return Integral(prior, conditionals, axes, design, center.log_marginal_likelihood, [center], point[0])
        peak, axes = find_peak(objective, prior, estimate, at_boundary)
        conditionals = Conditionals(objective, peak.mode, can_propagate)
        conditionals.correct_small_groups(np.eye(len(problem.parameters))[:, prior.free] @ axes.sds)
        conditionals.freeze_if_alike(prior.theta(axes.u(np.full(axes.sds.size, side))) for side in (-2, 2))
        top = conditionals.center.log_marginal_likelihood + prior.log_densities(axes.origin).sum()
        kept = {(0.0,) * axes.sds.size: conditionals.center}

        def at(place: Floats) -> Conditional:
            return kept.get(tuple(place)) or conditionals.at(prior.theta(axes.u(place)))._replace(sites=None)

        def log_density(place: Floats) -> float:
            tick()
            try:
                found = at(place)
            except InferenceError as error:
                record("failure", f"A point of the integration failed, and gets no weight. {error}")
                return -np.inf
            if len(kept) * problem.pattern.length < _MOST_KEPT:
                kept[tuple(place)] = found
            return float(found.log_marginal_likelihood + prior.log_densities(axes.u(place)).sum() - top)

        # A shape that shifts the intercept moves it by many sds, so it never counts as a narrow axis.
        shifts = problem.response.family.shifts_intercept & (prior.free < len(problem.response.parameters))
        design = explore(log_density, np.maximum(axes.sds, 0.15 * shifts), axes.warp)
        components = parallel_map(at, list(design.points))
    log_marginal_likelihood = float(top + design.log_mass + axes.log_volume)
    return Integral(prior, conditionals, axes, design, log_marginal_likelihood, components, peak.scores)


SCORES = np.linspace(-4.5, 4.5, 361)  # the normal scores at which quantiles are tabulated
# The sample's quantiles are interpolated between these scores. Closer knots would follow its noise.
KNOTS = np.array([-2.9, -2.0, -1.3, -0.65, 0, 0.65, 1.3, 2.0, 2.9])


def knot_quantiles(values: Floats, weights: Floats) -> Floats:
    """Return strictly increasing quantiles at the `KNOTS`, from a sample and its weights, both (k,)."""
    order = np.argsort(values)
    return np.interp(ndtr(KNOTS), np.cumsum(weights[order]) - weights[order] / 2, values[order]) + 1e-9 * KNOTS


def quantiles(sample: Floats, weights: Floats) -> Floats:
    """Return smooth quantiles of each column of a sample, (k, m), with a row for each of the `SCORES`."""
    curves = np.empty((SCORES.size, sample.shape[1]))
    for values, curve in zip(sample.T, curves.T, strict=True):
        at_knots = knot_quantiles(values, weights)
        inside = SCORES.clip(KNOTS[0], KNOTS[-1])
        spline = scipy.interpolate.CubicSpline(KNOTS, at_knots, bc_type="natural")
        if spline(inside, 1).min() < 0.3 * (np.diff(at_knots) / np.diff(KNOTS)).min():
            spline = scipy.interpolate.PchipInterpolator(KNOTS, at_knots)  # less smooth, but monotone
        outer = np.diff(at_knots)[[0, -1]] / np.diff(KNOTS)[[0, -1]]
        curve[:] = spline(inside) + (SCORES - inside) * outer[(SCORES > 0).astype(int)]
    return curves
