"""The whitened posteriors of a small model at many θ, which are factorised together.

One at a time, such a model would spend most of each draw in Python. Independent proposals of θ are known in advance.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from nestla.engines.likelihoods.base import QuadraticApproximation, WorkingModel
from nestla.engines.likelihoods.least_squares import MOST_CANCELLATION, pilot_quadratic
from nestla.engines.likelihoods.passes import PassLikelihood
from nestla.engines.mcmc.proposals import Place
from nestla.errors import InferenceError, plural
from nestla.model.prior import ConditionedPrior
from nestla.model.problem import Problem
from nestla.numerics.arrays import Floats
from nestla.numerics.linalg.entries import symmetric_product
from nestla.numerics.linalg.solver import FEW_CONSTRAINTS
from nestla.numerics.linalg.stacked import Root, StackAnalysis, StackedFactorisation
from nestla.numerics.runtime.trace import record

# A factor that costs more than this is quicker by itself, where BLAS serves it.
_MOST_FLOPS = 2e6
# A stack holds about this many numbers. More need fewer Python calls, and leave the cache.
_STACK_NUMBERS = 2**18
# A model is stacked if at least so many of its matrices fit in that. With fewer, Python's share is small anyway.
_FEWEST = 8


@dataclass(slots=True)
class StackedTarget:
    """What a `WhitenedPosterior` is for one θ of a stack."""

    problem: Problem
    likelihood: PassLikelihood | None
    theta: Floats
    prior: Floats  # the entries of Q
    center: Floats
    root: Root
    level: float

    @property
    def size(self) -> int:
        return self.center.size

    def coefficients(self, z: Floats) -> Floats:
        """Return the coefficients (p, 1) for z of shape (1, p)."""
        return (self.center + self.root.multiply(z[0]))[:, None]

    def __call__(self, z: Floats) -> tuple[Floats, Floats]:
        if self.likelihood is None:
            return -0.5 * np.vecdot(z, z), -z
        x, layout, idle = self.coefficients(z), self.problem.prior.layout, self.root.idle
        values, gradients, _ = self.likelihood.values_and_gradients(x, self.theta)
        pull, unused = symmetric_product(layout.rows, layout.cols, self.prior, x[:, 0], len(x)), idle @ z[0]
        gradient = self.root.whiten(gradients[:, 0] - pull) - unused @ idle
        return values - 0.5 * (pull @ x[:, 0] + unused @ unused), gradient[None]


class StackedTargets:
    """The Gaussian stand-ins for a likelihood, each expanded at zero, and the analysis of their pattern."""

    def __init__(
        self, problem: Problem, likelihood: PassLikelihood | None, stand_ins: Sequence[QuadraticApproximation]
    ) -> None:
        """Without a `likelihood` the model is least squares, which is its own stand-in."""
        self._problem, self._likelihood, zero = problem, likelihood, np.zeros(problem.pattern.size)
        at_zero = (
            [WorkingModel(problem, near).quadratic_at(zero, zero) for near in stand_ins]
            if likelihood
            else [pilot_quadratic(problem, zero)]
        )
        _, self._values, self._gradients, hessians = map(np.array, zip(*at_zero, strict=True))
        layout = problem.prior.layout
        self._analysis = StackAnalysis(problem.pattern, np.abs(hessians).max(axis=0), problem.prior.positions)
        self._hessians, self._entries = self._analysis.stored(hessians), self._analysis.locate(layout.rows, layout.cols)
        self.size = max(_STACK_NUMBERS // self._analysis.length, _FEWEST)

    @staticmethod
    def suits(problem: Problem, likelihood: PassLikelihood | None) -> bool:
        solver = problem.solver
        is_small = solver.flops < _MOST_FLOPS and _FEWEST * problem.pattern.length < _STACK_NUMBERS
        is_plain = solver.constraint_count <= FEW_CONSTRAINTS and not isinstance(problem.prior, ConditionedPrior)
        return is_small and is_plain and (likelihood is not None or problem.response.is_least_squares)

    def at(self, places: Sequence[Place]) -> list[StackedTarget | None]:
        """Return the target at each place, or None where its prior or its factor fails, or rounding could matter."""
        try:
            return self._at(places)
        except (np.linalg.LinAlgError, InferenceError) as error:  # No place's target may depend on its company.
            record("failure", f"Whitening at {plural(len(places), 'proposal')} failed. {error}")
            return [self.at([place])[0] for place in places] if len(places) > 1 else [None]

    @np.errstate(all="ignore")
    def _at(self, places: Sequence[Place]) -> list[StackedTarget | None]:
        problem, thetas = self._problem, np.array([place.theta for place in places])
        priors, prior_log_dets = problem.prior.at_each(thetas)
        if self._likelihood:
            nearest = [place.nearest for place in places]
            hessians, gradients = self._hessians[nearest], self._gradients[nearest]
        else:
            precisions = np.exp(-thetas[:, :1])
            hessians, gradients = precisions * self._hessians, precisions * self._gradients
        self._analysis.add(hessians, self._entries, priors)
        factors = StackedFactorisation(problem.solver, self._analysis, hessians)
        whitened = factors.whiten(gradients)
        levels, gains = 0.5 * (prior_log_dets - factors.log_det), 0.5 * np.vecdot(whitened, whitened)
        is_sound = np.isfinite(levels + gains)
        if not self._likelihood:
            levels += gains + precisions[:, 0] * self._values - 0.5 * problem.totals.frequency * thetas[:, 0]
            levels += problem.totals.log_constant
            is_sound &= gains < MOST_CANCELLATION
        each = zip(thetas, priors, factors.multiply_root(whitened), factors, levels.tolist(), strict=True)
        return [
            StackedTarget(problem, self._likelihood, *own) if sound else None
            for own, sound in zip(each, is_sound, strict=True)
        ]
