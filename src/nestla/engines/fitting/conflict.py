"""Checks for conflict between a prior and the data, in the spirit of Box (1980).

For a normal prior and a normal likelihood, the squared distance between their centres, over the sum of their
variances, is χ² on one degree of freedom. It equals twice what the two log densities fall from their own peaks to the
posterior mode. That second form serves for any prior.
"""

from collections.abc import Iterator

import numpy as np

from nestla.engines.fitting.fit import Fit
from nestla.engines.inla.hyperprior import Density, log_jacobian
from nestla.engines.inla.integration import Integral
from nestla.numerics.calculus.differences import differenced
from nestla.parameters.parameter import squeezed
from nestla.parameters.scales import STANDARD_DEVIATION, LogVariance, Scale
from nestla.priors import SLOPES, GaussianPrior

_CONFLICT = 9.0  # A larger χ² is a conflict. A lower limit finds milder ones, and warns of more sound priors.
# A default prior has heavy tails, and mostly gives way. It is reported only if it moves the estimate by this many
# standard errors. A lower limit would warn of every wiggly curve.
_NOTABLE_SHIFT = 0.5
_POINTS = 181  # at which a prior's peak is sought; more find a narrow one more closely, and take longer
_LEAST_EXPLAINED = 1e-8  # If the data remove a smaller share of a prior's variance, rounding hides how much.


def conflicts(peak: Fit, integral: Integral) -> Iterator[str]:
    """Yield a warning for each prior that conflicts with the data. `peak` is the fit at the posterior mode of θ."""
    for name, prior, chi_square in (*_of_hyperparameters(peak, integral), *_of_coefficients(peak)):
        if chi_square > _CONFLICT:
            yield (
                f"The prior of '{name}', {prior}, conflicts with the data, which favour values that it makes very "
                "unlikely. Give it a wider prior, unless this one is meant to override them."
            )


def _of_coefficients(peak: Fit) -> Iterator[tuple[str, str, float]]:
    """Yield the name, the prior and the χ² of each fixed effect that was given a prior."""
    priors = {squeezed(name): prior for name, prior in peak.structure.description.priors.items()}
    for block, *_ in peak.structure.in_role("fixed"):
        for index, name in enumerate(block.coefficient_names()):
            prefix = block.name.removesuffix("fixed")
            of_slopes = None if name == f"{prefix}Intercept" else priors.get(prefix + SLOPES)
            if isinstance(prior := priors.get(squeezed(name), of_slopes), GaussianPrior):
                posterior = peak.marginals(block.name)
                # Under the prior, the posterior mean varies by as much as the data reduce the variance.
                explained = max(1 - prior.precision * posterior.variance[index], _LEAST_EXPLAINED)
                yield name, repr(prior), prior.precision * (posterior.mean[index] - prior.mean) ** 2 / explained


def _of_hyperparameters(peak: Fit, integral: Integral) -> Iterator[tuple[str, str, float]]:
    """Yield the name, the prior and the χ² of each free hyperparameter."""
    prior = integral.prior
    for j, density, scores in zip(prior.free, prior.densities, integral.scores, strict=True):
        parameter = peak.problem.parameters[j]
        of_prior, of_likelihood = _falls(density, parameter.scale, peak.theta[j], *scores)
        # Under separation the data favour an infinite variance, and a default prior is right to resist that.
        if parameter.prior or (of_likelihood > _NOTABLE_SHIFT**2 and not peak.record.separation):
            yield parameter.name, density.text, of_prior + of_likelihood


def _falls(density: Density, scale: Scale, theta: float, score: float, information: float) -> tuple[float, float]:
    """Return twice the falls of the log prior and of the log-likelihood, from their peaks to the mode `theta`.

    A density's peak depends on its scale, so a prior must conflict both as one of θ and as one of the sd or share.
    Otherwise every variance of zero would conflict with a prior that is flat near a zero sd.
    """
    natural = STANDARD_DEVIATION if isinstance(scale, LogVariance) else scale
    places = np.append(np.linspace(*density.limits, _POINTS), theta).tolist()
    heights = np.array([density.log(place) for place in places])
    jacobians = np.array([log_jacobian(natural, place) for place in places])
    fall = min(np.nanmax(each) - each[-1] for each in (heights, heights - jacobians))
    # The likelihood's fall is the score statistic, for as much of the score as the prior holds back on both scales.
    in_theta = differenced(density.log, theta)[1]
    in_natural = in_theta - differenced(lambda place: log_jacobian(natural, place), theta)[1]
    pulls = np.array([in_theta, in_natural, -score])
    gradient = np.clip(0, pulls.min(), pulls.max())
    return float(2 * fall), float(gradient**2 / max(information, 1e-300))
