"""This module estimates functions of the predictors' averages over a reference grid, from a fit or from its draws."""

from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol

import numpy as np
from scipy import sparse

from nestla.engines.fitting.fit import Fit
from nestla.model.structure import offsets
from nestla.numerics.arrays import Floats, Ints, Mask
from nestla.numerics.calculus.jet import Jet, Value
from nestla.results.estimates import DrawnEstimates, Estimates, JointEstimates
from nestla.results.questions.reference_grid import ReferenceGrid

# A combination is not estimable if it leaves the span of the training rows by more than this. A lower limit would
# refuse some that only rounding has moved.
_LEAK = 1e-4


class _Part(NamedTuple):
    weight: float
    designs: list[sparse.csr_array]  # for each predictor, the raw design (q, raw columns) of its averages
    offsets: Floats  # (K, q)


class Estimand:
    """These are q weighted sums of one function of the predictors, averaged over grids. A slope has two grids."""

    def __init__(
        self, fit: Fit, function: Callable[..., Value], grids: Sequence[tuple[float, ReferenceGrid]], unit: float = 1.0
    ) -> None:
        """Take a `function` of η and the auxiliary parameters. The estimands times `unit` are on the scale of that."""
        self._fit, self._function, self._unit, self._parts = fit, function, unit, list[_Part]()
        structure = fit.structure
        for weight, (_, table, weights) in grids:
            rows = structure.project(table, fit.theta)[0]
            designs = [
                weights @ rows.matrix(k, structure.columns.raw_size) for k in range(structure.response.predictors)
            ]
            self._parts.append(_Part(weight, designs, offsets(structure.description, table) @ weights.T))

    def _values(self, eta: Sequence[Value], theta: Sequence[Value] | Floats) -> Value:
        return self._function(eta[0], *self._fit.structure.response.auxiliaries(eta, theta))

    def linearised(self, fit: Fit, some: Ints) -> tuple[Floats, Floats, Floats]:
        """Return some estimands (q,) under one mixture component, and their gradients in x (p, q) and θ (m, q)."""
        columns, total = fit.structure.columns, Jet(np.zeros(some.size), {}, 1)
        raw, gradients = columns.to_raw(fit.x), np.zeros((columns.raw_size, some.size))
        for weight, designs, offset in self._parts:
            designs = [design[some] for design in designs]
            eta = [Jet.variable(design @ raw + offset[k, some], k, 1) for k, design in enumerate(designs)]
            values = self._values(eta, fit.theta_jets) * weight
            gradients += sum(design.toarray().T * values[k] for k, design in enumerate(designs))
            total = total + values
        in_theta = np.reshape([total[~j] + np.zeros(some.size) for j in range(fit.theta.size)], (-1, some.size))
        return total.value, columns.at(fit.x).from_raw(gradients), in_theta

    def drawn(self, raw: Floats, thetas: Floats, some: Ints) -> Floats:
        """Return draws (q, draws) of some estimands, from those of the raw coefficients and of θ, (m, draws)."""
        return np.asarray(
            sum(
                weight
                * self._values([own[some] @ raw + offset[k, some, None] for k, own in enumerate(designs)], thetas)
                for weight, designs, offset in self._parts
            )
        )

    def is_estimable(self, some: Ints, weights: Floats) -> Mask:
        """Return whether the data determine each combination of some estimands, whose weights are a row of (c, q)."""
        if (probe := self._fit.problem.aliasing.probe) is None:
            return np.ones(len(weights), dtype=bool)
        gradients = self.linearised(self._fit, some)[1] * self._unit
        return np.abs(weights @ (probe @ gradients)) <= _LEAK + 1e-8 * np.abs(weights) @ (abs(probe) @ abs(gradients))


Family = tuple[Ints, Floats]  # q of the estimands, and the weights (c, q) of their combinations
Found = tuple[Estimates | DrawnEstimates, Floats]


class Posterior(Protocol):
    @property
    def fit(self) -> Fit: ...

    def estimates(self, estimand: Estimand, families: Sequence[Family]) -> list[Found]:
        """Return, for each family, the estimates of its combinations and the covariance (q, q) of its estimands."""


class FittedPosterior(NamedTuple):
    """This is a fit's own posterior, against which an estimand is linearised."""

    fit: Fit

    def estimates(self, estimand: Estimand, families: Sequence[Family]) -> list[Found]:
        def joint(fit: Fit, some: Ints) -> JointEstimates:
            value, gradients, in_theta = estimand.linearised(fit, some)
            uncertainty = fit.uncertainty
            return JointEstimates(
                value, uncertainty.among(gradients, in_theta), uncertainty.derivatives_among(gradients)
            )

        shares, by_component = self.fit.weights, self.fit.map_mixture(lambda own: [joint(own, s) for s, _ in families])
        return [
            (
                Estimates.of(shares, [each.linearised(weights) for each in components]),
                np.tensordot(shares, [each.covariance for each in components], 1),
            )
            for (_, weights), *components in zip(families, *by_component, strict=True)
        ]


class DrawnPosterior(NamedTuple):
    """These are draws from a fit's posterior."""

    fit: Fit
    x: Floats  # (p, draws)
    thetas: Floats | None  # (draws, m), unless they were held fixed

    def estimates(self, estimand: Estimand, families: Sequence[Family]) -> list[Found]:
        raw, thetas = (
            self.fit.structure.columns.to_raw(self.x),
            self.fit.theta if self.thetas is None else self.thetas.T,
        )
        drawn = ((estimand.drawn(raw, thetas, some), weights) for some, weights in families)
        return [(DrawnEstimates(weights @ draws), np.atleast_2d(np.cov(draws))) for draws, weights in drawn]
