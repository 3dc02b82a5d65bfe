"""A stationary first-order autoregression has a tridiagonal precision (Rue and Held 2005, chapter 1)."""

from dataclasses import replace
from typing import Self

import numpy as np
from scipy.linalg import solveh_banded

from nestla.errors import DataContractError
from nestla.formula.tree import Node
from nestla.numerics.arrays import Floats, require
from nestla.numerics.calculus.jet import Jet
from nestla.numerics.design.strips import Strip
from nestla.parameters.declared import Setting
from nestla.parameters.parameter import Parameter
from nestla.parameters.scales import Interval
from nestla.terms.precisions.base import Precision, PrecisionValue
from nestla.terms.temporal.ordered import Gap, OrderedBlock, on_pair, series_variance
from nestla.terms.temporal.timeline import Timeline
from nestla.terms.training import Training


class AR1Block(OrderedBlock):
    """The block of an AR(1) series, with a coefficient for each distinct time. The times may be unevenly spaced."""

    def __init__(self, times: Timeline, variance: Parameter, rho: Parameter) -> None:
        super().__init__(times, replace(variance, is_marginal=True), replace(rho, is_autocorrelation=True))
        self._rho = _range_of_rho(times)
        require(rho.scale == self._rho, "its correlation has the wrong range")
        self.precision = Autoregression(np.diff(self._nodes), self._rho)

    @classmethod
    def learn(
        cls, name: str, index: Node, precision: Setting, rho: Setting, data: Training, rho_name: str = "rho"
    ) -> Self:
        scale = _range_of_rho(times := Timeline.learn(name, index, 2, data))
        correlation = data.settings.bind(rho, f"{rho_name}({name})", scale, scale.working(0.5))
        return cls(times, series_variance(name, precision, data, 0.25), correlation)

    def _interpolation(self, positions: Floats, theta: Floats) -> list[Strip]:
        (first, share), gap = self._nearest_pair(positions), self._locate(positions)[1]
        rho = self._rho.natural(theta[1])
        before, after = rho**gap.since, rho**gap.until
        if np.isnan(before + after).any():
            raise DataContractError(f"'{self.name}' has a negative rho, so it cannot be predicted between its steps.")
        both = 1 - (before * after) ** 2
        left, right = before * (1 - after**2) / both, after * (1 - before**2) / both
        # Beyond an end, the one neighbour is the other of the two nearest nodes.
        weights = np.where(share < 0, right, left * (share < 1)), np.where(share >= 1, left, right * (share >= 0))
        return on_pair(first, *weights)

    def _covariance(self, early: Gap, late: Gap, apart: Floats | float, theta: Floats) -> Floats:
        rho = self._rho.natural(theta[1])
        innovations = [1 - (rho**2) ** steps for steps in (early.since, late.until, early.since + early.until)]
        return rho**apart * innovations[0] * innovations[1] / innovations[2]


def _range_of_rho(times: Timeline) -> Interval:
    return Interval(-1 if times.is_whole else 0, 1)  # a negative rho has no fractional power


class Autoregression(Precision):
    """The precision of an AR(1) series at times that are `gaps` (p - 1,) steps apart.

    The entries are the diagonal and then the subdiagonal. θ is (log variance, logit rho).
    """

    def __init__(self, gaps: Floats, rho: Interval) -> None:
        self.rank, self._rho = gaps.size + 1, rho
        self._gaps, self._gap_of = np.unique(gaps, return_inverse=True)
        nodes = np.arange(self.rank)
        self.rows, self.cols = (np.concatenate([nodes, nodes[1:]]), np.concatenate([nodes, nodes[:-1]]))

    def at(self, theta: Floats) -> PrecisionValue:
        correlation = self._rho.natural(Jet.variable(theta[1], 0, 1)) ** self._gaps
        unexplained = 1 - correlation * correlation
        excess, link, log_det = (
            np.stack([part.value, part[0]])[:, self._gap_of]  # the value, and its derivative in rho
            for part in (1 / unexplained - 1, -correlation / unexplained, -np.log(unexplained))
        )
        diagonal = np.pad(excess, ((0, 0), (1, 0))) + np.pad(excess, ((0, 0), (0, 1))) + [[1], [0]]
        entries, derivative = np.hstack([diagonal, link]) * np.exp(-theta[0])
        total, total_derivative = log_det.sum(axis=1)
        return PrecisionValue(
            entries,
            np.stack([-entries, derivative]),
            total - self.rank * theta[0],
            np.array([-self.rank, total_derivative]),
        )

    def solve_mixed(self, theta: Floats, value: PrecisionValue, x: Floats, mixed: Floats) -> Floats:
        bands = np.append(value.entries, 0).reshape(2, self.rank)
        return np.stack([-x, solveh_banded(bands, mixed[1], lower=True, check_finite=False)])
