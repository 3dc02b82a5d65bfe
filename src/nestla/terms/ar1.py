"""First-order autoregression."""

from dataclasses import dataclass, replace

import numpy as np
from scipy.linalg import solveh_banded

from nestla.arrays import Floats
from nestla.calculus.jet import Jet
from nestla.data.table import Table
from nestla.design.strips import Strip
from nestla.errors import DataContractError
from nestla.parameters.declared import Setting, check_setting
from nestla.parameters.scales import Logit
from nestla.terms.base import Block, Projection
from nestla.terms.precision import Precision, PrecisionValue
from nestla.terms.timeline import OrderedTerm, Timeline, neighbours
from nestla.terms.training import Training


@dataclass(frozen=True)
class AR1(OrderedTerm):
    """A stationary series in which times h steps apart have covariance rho^h / precision."""

    rho: Setting = 0.5

    functions = ("ar1",)
    estimated = ("precision", "rho")

    def __post_init__(self) -> None:
        super().__post_init__()
        check_setting(self.rho, f"The rho of '{self.name}'", -1, 1)

    def bind(self, data: Training) -> Block:
        return AR1Block(self, data)


class AR1Block(Block):
    role = "random"

    def __init__(self, term: AR1, data: Training) -> None:
        self._times = Timeline(term, data)
        self.name, self.size, self.notes = (term.name, self._times.positions.size, [self._times.note()])
        self._rho = Logit(-1 if self._times.is_whole else 0, 1)  # a negative rho has no fractional power
        rho = data.settings.bind(term.rho, f"rho({term.name})", self._rho, self._rho.working(0.5))
        self.parameters = (replace(data.variance(term.precision, term.name), is_marginal=True), rho)
        self.precision = Autoregression(np.diff(self._times.positions), self._rho)

    def encode(self, table: Table) -> list[Strip]:
        return [Strip(self._times.levels_of(table), np.ones((len(table), 1)))]

    def project(self, table: Table, theta: Floats) -> Projection:
        """A new time depends only on the nearest time on each side of it."""
        first, since, until = neighbours(self._times.positions, self._times.positions_of(table))
        rho = self._rho.natural(theta[1])
        left = np.where(until < 0, 0, rho ** np.abs(since))
        right = np.where(since < 0, 0, rho ** np.abs(until))
        if np.isnan(left + right).any():
            raise DataContractError(f"'{self.name}' has a negative rho, so it cannot be predicted between its steps.")
        both = 1 - (left * right) ** 2
        weights = np.column_stack([left * (1 - right**2), right * (1 - left**2)]) / both[:, None]
        return Projection([Strip(first, weights)], np.exp(theta[0]) * (1 - left**2) * (1 - right**2) / both)

    def labels(self) -> list[str]:
        return self._times.labels()


class Autoregression(Precision):
    """Tridiagonal: the diagonal, and then the entries under it. θ is (log variance, logit rho)."""

    def __init__(self, gaps: Floats, rho: Logit) -> None:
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
        entries, slope = np.hstack([diagonal, link]) * np.exp(-theta[0])
        total, total_slope = log_det.sum(axis=1)
        return PrecisionValue(
            entries, np.stack([-entries, slope]), total - self.rank * theta[0], np.array([-self.rank, total_slope])
        )

    def displacements(self, theta: Floats, value: PrecisionValue, x: Floats, forces: Floats) -> Floats:
        bands = np.append(value.entries, 0).reshape(2, self.rank)
        return np.stack([-x, solveh_banded(bands, forces[1], lower=True, check_finite=False)])
