"""The search for the hyperparameters under one likelihood: a first descent, and others that may beat it."""

from collections.abc import Callable

import numpy as np

from nestla.engines.laplace.descent import Descent, SearchResult, least_edf
from nestla.engines.laplace.likelihood import Likelihood, WorkingModel
from nestla.engines.laplace.newton import Mode, Newton
from nestla.engines.laplace.restarts import mixed_start, revived_start, undersmoothed_start
from nestla.engines.laplace.singular import among_several_modes, loosening_link
from nestla.engines.laplace.trust_region import Optimum
from nestla.errors import InferenceError, OptimizationError
from nestla.model.problem import Problem
from nestla.numerics.arrays import Floats
from nestla.numerics.runtime.trace import record, tolerating

# How far the log of the noise variance first may fall. Below that, overlapping terms lose it to rounding.
_QUIETEST_NOISE = 16.0
# A link with fewer degrees of freedom and rows than these is tried again, from the log variance of a loose one.
_BENT_LINK_EDF, _TELLING_ROWS, _LOOSE_LINK = 2.0, 5_000, 1.5
_LEAST_SOUND_EDF = -0.25  # of any term: below this, a loose link's lead may be owed to a pole


class Search:
    def __init__(
        self,
        problem: Problem,
        likelihood: Likelihood,
        tick: Callable[[], None],
        tolerance: float,
        is_near: bool = False,
    ) -> None:
        """A search that `is_near` its optimum goes straight there, and looks for no other."""
        self._problem, self._likelihood, self._is_near = problem, likelihood, is_near
        self._descent = Descent(problem, likelihood, tick, tolerance, is_near)

    def held_at(self, theta: Floats, x: Floats) -> SearchResult:
        mode = self._descent.mode(theta, x)
        return SearchResult(mode, np.zeros(theta.size, dtype=bool), np.zeros((theta.size, theta.size)), 0)

    def run(self, theta: Floats, x: Floats) -> SearchResult:
        descent = self._descent
        try:
            return self.exactly(theta, x)
        except InferenceError as error:
            has_one_mode = self._problem.response.family.is_concave and not descent.may_be_singular
            if has_one_mode or not any(parameter.is_free for parameter in descent.parameters):
                raise
            record("failure", f"The exact search failed, so one that avoids a singular Hessian follows. {error}")
            descent.parameters = self._problem.parameters
            return (loosening_link if descent.of_link.any() else among_several_modes)(descent, theta, x)

    def exactly(self, theta: Floats, x: Floats) -> SearchResult:
        descent, has_noise = self._descent, any(slot.is_scale for slot in self._problem.response.estimated[:1])
        if not any(parameter.is_free for parameter in descent.parameters):
            return self.held_at(theta, x)
        if has_noise:
            noise, *others = descent.parameters
            descent.parameters = [noise.within(low=noise.start - _QUIETEST_NOISE), *others]
        best = descent.finish(optimum := descent.descend(theta, x))
        for restart_from in () if self._is_near else (self._from_undersmoothed, self._revived, self._looser):
            with tolerating("A restart"):
                if (restart := restart_from(optimum, best.mode)) and restart.last.value < optimum.last.value - 1e-3:
                    best, optimum = descent.finish(restart), restart
        if has_noise and optimum.at_boundary[0] and optimum.last.gradient[0] > 0.1:
            with tolerating("The search for a smaller noise variance"):
                best = self._quieter(optimum)
        return best._replace(evaluations=descent.evaluations)

    def _from_undersmoothed(self, found: Optimum, mode: Mode) -> Optimum | None:
        """A term with many scales has a second optimum where it follows what the first calls noise.

        That can only be better if freeing the terms explains more than chance would.
        """
        descent, likelihood, known = self._descent, self._likelihood, found.last.value

        def partly_undersmoothed(
            likelihood: Likelihood, theta: Floats, x: Floats, tolerance: float, hold: int
        ) -> Optimum:
            undersmoothed = descent.minimise(likelihood, theta, x, tolerance, hold, known)
            with tolerating("A restart with some terms smooth again"):
                if (theta_mixed := mixed_start(self._problem, likelihood, undersmoothed, found.theta)) is not None:
                    mixed = descent.minimise(likelihood, theta_mixed, undersmoothed.x, tolerance, hold, known)
                    return mixed if mixed.last.value < undersmoothed.last.value else undersmoothed
            return undersmoothed

        if (theta := undersmoothed_start(descent.parameters, found.theta, descent.auxiliaries)) is None:
            return None
        working = self._working(mode)
        freed = Newton(self._problem, working, theta).approach(mode.x, 0.0)
        gained = 2 * (freed.point.quadratic.value - mode.point.quadratic.value)
        spent = float(mode.prior.shrinkage(mode.covariance).sum() - freed.prior.shrinkage(freed.covariance).sum())
        if gained < spent + 2 * np.sqrt(2 * max(spent, 1)) and 4 * spent < self._problem.totals.frequency:
            return None
        record("restart", "from undersmoothed terms")
        if likelihood.is_quadratic or (descent.auxiliaries and not descent.passes_are_expensive):
            start = freed.x if likelihood.is_quadratic else mode.x
            return partly_undersmoothed(likelihood, theta, start, descent.tolerance, 0)
        # The working model only spares a search that cannot win.
        with tolerating("The restart on a working model", (OptimizationError,)):
            restart = partly_undersmoothed(working, theta, freed.x, 0.01, descent.auxiliaries)
            if not restart.last.value < known - 0.5:
                return None
            theta = restart.theta
        return descent.descend(theta, mode.x, known)

    def _revived(self, found: Optimum, mode: Mode) -> Optimum | None:
        theta = revived_start(self._descent.parameters, mode, found.last.information, self._working(mode))
        if theta is None:
            return None
        record("restart", "of near-zero variances at other correlations or ranges")
        return self._descent.descend(theta, mode.x, found.last.value)

    def _looser(self, found: Optimum, mode: Mode) -> Optimum | None:
        """A link that levels off needs log slopes far from zero, of which a nearly plain one gives no hint."""
        descent = self._descent
        is_loosened = descent.of_link & [parameter.is_free for parameter in descent.parameters]
        own = [p.coefficients for p in self._problem.structure.blocks if is_loosened[p.parameters].any()]
        if not own or self._problem.totals.rows > _TELLING_ROWS or mode.edf[own[0]].sum() > _BENT_LINK_EDF:
            return None
        record("restart", "from a strongly bent link")
        loose = [np.clip(_LOOSE_LINK, *parameter.limits) for parameter in descent.parameters]
        theta = np.where(is_loosened, loose, found.theta)
        restart = descent.minimise(self._likelihood, theta, mode.x, descent.tolerance, known=found.last.value)
        return restart if least_edf(descent.mode(restart.theta, restart.x)) > _LEAST_SOUND_EDF else None

    def _working(self, mode: Mode) -> Likelihood:
        return self._likelihood if self._likelihood.is_quadratic else WorkingModel(self._problem, mode.point.quadratic)

    def _quieter(self, found: Optimum) -> SearchResult:
        """The noise is truly tiny, so it may fall for as long as rounding allows."""
        self._descent.parameters = self._problem.parameters
        further = self._descent.descend(found.theta, found.x)
        further.at_boundary[0] |= further.last.gradient[0] > 1
        return self._descent.finish(further)
