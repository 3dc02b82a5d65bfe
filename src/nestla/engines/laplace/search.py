"""The search for the hyperparameters under one objective: a first descent, and restarts that may beat it."""

from collections.abc import Callable, Sequence

import numpy as np

from nestla.engines.laplace.descent import Descent, SearchResult
from nestla.engines.laplace.objective import Objective
from nestla.engines.laplace.restarts import RESTARTS
from nestla.engines.laplace.singular import short_of_singularity
from nestla.engines.laplace.trust_region import Optimum
from nestla.errors import InferenceError
from nestla.numerics.arrays import Floats
from nestla.numerics.runtime.trace import record, tolerating
from nestla.parameters.parameter import Parameter

# How far the log of the noise variance may fall at first. Below that, overlapping terms lose it to rounding.
_FIRST_FALL_OF_NOISE = 16.0
# A variance inflation factor above this leaves too few digits in a pivot of H for its standard errors to be right.
_MOST_INFLATION = 1e13
# A restart must gain this much to be kept, so that rounding does not choose between two arrivals at one optimum.
_LEAST_GAIN = 1e-3
# An exact optimum within this of an estimate that stopped short confirms it. One further off may be a collapsed scale.
_CONFIRMING = 2.0


def with_floor_on_noise(parameters: Sequence[Parameter], start: float) -> list[Parameter]:
    """Return the parameters of a first descent, whose log noise variance begins at `start`."""
    noise, *others = parameters
    return [noise.within(low=min(noise.start - _FIRST_FALL_OF_NOISE, start)), *others]


class Search:
    """A search runs one descent in θ and then the restarts, and keeps the best optimum."""

    def __init__(self, objective: Objective, tick: Callable[[], None], tolerance: float, is_near: bool = False) -> None:
        """Set up a search. One that `is_near` its optimum goes straight there, and looks for no other."""
        self._problem, self._is_near = objective.problem, is_near
        self._descent = Descent(objective, tick, tolerance, is_near)

    def held_at(self, theta: Floats, x: Floats) -> SearchResult:
        """Return the result at these hyperparameters, with no search."""
        return self._descent.finish(theta, x)

    def run(self, theta: Floats, x: Floats) -> SearchResult:
        """Search `exactly`, or if the posterior has several modes that defeat that, short of a singular Hessian."""
        descent = self._descent
        try:
            return self.exactly(theta, x)
        except InferenceError as error:
            has_one_mode = self._problem.response.family.is_concave and not descent.may_be_singular
            if has_one_mode or not any(parameter.is_free for parameter in descent.parameters):
                raise
            record("failure", f"The exact search failed, so one that avoids a singular Hessian follows. {error}")
        descent.parameters = self._problem.parameters
        found = short_of_singularity(descent, theta, x)
        descent.parameters = self._problem.parameters
        with tolerating("The exact search from there"):  # Often it was only the path that passed a singular Hessian.
            exact = self.exactly(found.mode.theta, found.mode.x)
            gain = exact.mode.log_marginal_likelihood - found.mode.log_marginal_likelihood
            if abs(gain) < _CONFIRMING or not self._problem.response.scales:
                return exact
        return found

    def exactly(self, theta: Floats, x: Floats) -> SearchResult:
        """Return the best optimum of the objective itself that the first descent or a restart finds."""
        descent, has_noise = self._descent, any(each.is_scale for each in self._problem.response.estimated[:1])
        if not any(parameter.is_free for parameter in descent.parameters):
            return self.held_at(theta, x)
        if has_noise:
            descent.parameters = with_floor_on_noise(descent.parameters, theta[0])
        best = descent.finish_at(optimum := descent.descend(theta, x))
        for restart in () if self._is_near else RESTARTS:
            with tolerating("A restart"):
                other = restart(descent, optimum, best.mode)
                if other and other.last.value < optimum.last.value - max(_LEAST_GAIN, descent.tolerance):
                    best, optimum = descent.finish_at(other), other
        if has_noise and optimum.at_boundary[0] and optimum.last.gradient[0] > 0.1:
            with tolerating("The search for a smaller noise variance"):
                best = self._with_less_noise(optimum) or best
        return best._replace(evaluations=descent.evaluations)

    def _with_less_noise(self, found: Optimum) -> SearchResult | None:
        """Let a noise variance that is truly tiny fall further, or return None if rounding would decide the result."""
        self._descent.parameters = self._problem.parameters
        further = self._descent.descend(found.theta, found.x)
        further.at_boundary[0] |= further.last.gradient[0] > 1
        result = self._descent.finish_at(further)
        mode, every = result.mode, np.arange(further.x.size)
        inflation = mode.covariance * mode.prior.added_to(mode.point.quadratic.hessian)
        return result if inflation[self._problem.pattern.locate(every, every)].max() < _MOST_INFLATION else None
