"""The posterior as a mixture over the hyperparameters."""

from typing import NamedTuple

import numpy as np

from nestla.arrays import Floats, Mask
from nestla.errors import InferenceError
from nestla.inla.conditional import Conditional, Conditionals
from nestla.inla.hyperprior import Hyperprior
from nestla.inla.peak import find_peak
from nestla.inla.surface import explore
from nestla.laplace.mode import Mode
from nestla.laplace.reml import solver_threads
from nestla.model.problem import Problem
from nestla.runtime.progress import progress
from nestla.runtime.threads import parallel_map

_MOST_KEPT = 2**25  # numbers, in Hessians that may turn out not to be needed


class Integral(NamedTuple):
    prior: Hyperprior
    conditionals: Conditionals
    log_evidence: float
    weights: Floats
    components: list[Conditional]
    sample: Floats  # of u, which with its weights follows the posterior
    sample_weights: Floats


def integrate(problem: Problem, estimate: Mode, at_boundary: Mask, can_propagate: bool) -> Integral:
    """`estimate` is the fit at the optimised hyperparameters, from which the search starts."""
    prior = Hyperprior(problem.structure)
    with solver_threads(problem), progress("Integrating") as tick:
        if not prior.free.size:
            conditionals = Conditionals(problem, estimate, can_propagate)
            center, one = conditionals.center, np.ones(1)
            return Integral(prior, conditionals, center.log_evidence, one, [center], np.zeros((1, 0)), one)
        peak, axes = find_peak(problem, prior, estimate, at_boundary)
        conditionals = Conditionals(problem, peak.mode, can_propagate)
        top = conditionals.center.log_evidence + prior.log_densities(peak.u).sum()
        kept = {(0.0,) * peak.u.size: conditionals.center}

        def at(place: Floats) -> Conditional:
            return kept.get(tuple(place)) or conditionals.at(prior.theta(peak.u + axes @ place))._replace(sites=None)

        def log_density(place: Floats) -> float:
            tick()
            try:
                found = at(place)
            except InferenceError:
                return -np.inf
            if len(kept) * problem.pattern.length < _MOST_KEPT:
                kept[tuple(place)] = found
            return float(found.log_evidence + prior.log_densities(peak.u + axes @ place).sum() - top)

        surface = explore(log_density, peak.u.size)
        components = parallel_map(at, list(surface.points))
    log_evidence = float(top + surface.log_mass + np.linalg.slogdet(axes)[1])
    sample = peak.u + surface.sample @ axes.T
    return Integral(prior, conditionals, log_evidence, surface.weights, components, sample, surface.sample_weights)
