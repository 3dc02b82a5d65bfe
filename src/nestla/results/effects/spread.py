"""This module finds how widely random effects spread the rows of an average, which matters under a curved link.

The average of many groups' means is not the mean at their average effect, nor at their shrunken estimates. So each
row's prediction is integrated over the part of its random effects that varies between the rows. The part that they
all share only moves the average as a whole, and so is left to its interval. A single row thus keeps its prediction.
"""

from collections.abc import Collection, Iterator
from typing import NamedTuple

import numpy as np

from nestla.data.table import Table
from nestla.engines.fitting.fit import Fit
from nestla.engines.laplace.correction import moved
from nestla.model.layout import Placed
from nestla.numerics.arrays import Floats, Ints
from nestla.numerics.calculus.quadrature import product_rule
from nestla.results.prediction.predictors import predict_complete

# A predictor whose sd is below each of these gets that many Gauss-Hermite nodes, and any other the last. More nodes
# give more digits, and each costs a prediction of every row.
_SDS = (1e-6, 0.3, 1.0)
_NODES = (1, 5, 9, 25)
# A longer difference in θ suffers less from rounding, and more from truncation.
_SPACING = 1e-6


class RowSpread(NamedTuple):
    """This is the variance over which each of K predictors is integrated in each of n rows."""

    variances: Floats  # (K, n)
    derivatives: dict[int, Floats]  # of the variances, in each uncertain parameter of a population

    @classmethod
    def none(cls, fit: Fit, table: Table) -> "RowSpread":
        return cls(np.zeros((fit.structure.response.predictors, len(table))), {})

    @classmethod
    def of(
        cls, fit: Fit, table: Table, shares: Floats, integrated_out: Collection[str], of_all_terms: bool
    ) -> "RowSpread":
        """Return the spread of averages with `shares` (averages, n). The fit leaves out the `integrated_out` terms.

        It is that of the random terms, or `of_all_terms` in the main predictor too.
        """
        description, random = fit.structure.description, [p for p in fit.structure.blocks if p.block.is_random]
        main = [placed for placed in fit.structure.blocks if of_all_terms and not placed.predictor]
        held = {placed.block.name for placed in random + main} - description.excluded
        whole = [placed for placed in random if placed.block.name in integrated_out]
        only_held = fit.without(description.excluded)
        only_held.structure = only_held.structure.only(held)
        known = unshared = cls.none(fit, table).variances
        if held:
            forms = predict_complete(only_held, table, with_variance=True).forms
            known = np.array([forms[k, k] for k in range(len(known))])
            unshared = _unshared(only_held, table, shares, known)

        def with_whole(variances: Floats, theta: Floats) -> Floats:
            for placed in whole:
                variances[placed.predictor] += population_variance(fit, placed, table, theta)
            return variances

        def of_populations(theta: Floats) -> Floats:
            of_new_levels = only_held.structure.project(table, theta)[1] if held else 0
            return with_whole(unshared * of_new_levels, theta)

        here, steps = of_populations(fit.theta), _SPACING * np.eye(fit.theta.size)
        uncertain = [
            j for p in random for j in range(fit.theta.size)[p.parameters] if fit.uncertainty.directions[j].any()
        ]
        derivatives: dict[int, Floats] = {
            j: (of_populations(moved(fit.problem.parameters, fit.theta, steps[j])) - here) / _SPACING
            for j in (uncertain if here.any() else ())
        }
        return cls(with_whole(unshared * known, fit.theta), derivatives)

    def nodes(self, places: Ints) -> Iterator[tuple[Floats, float, list[tuple[int, Floats]]]]:
        """Yield each node's shifts (K, rows) of the predictors, its weight, and the shifts' derivatives in θ."""
        widest, sds = np.sqrt(self.variances.max(axis=1)), np.sqrt(self.variances[:, places])
        spreading = np.flatnonzero(widest > _SDS[0])
        z = np.zeros((len(sds), 1))
        for node, log_weight in zip(
            *product_rule(_NODES[np.searchsorted(_SDS, widest.max())], spreading.size), strict=True
        ):
            z[spreading, 0] = node
            rates = z / (2 * sds.clip(_SDS[0]))
            yield (
                z * sds,
                float(np.exp(log_weight)),
                [(j, rates * own[:, places]) for j, own in self.derivatives.items()],
            )


def new_level_covariance(fit: Fit, table: Table, in_eta: Floats, theta: Floats) -> Floats:
    """Return the covariance (q, q) that new levels and times give to q sums with gradients `in_eta` (K, n, q)."""
    news = fit.structure.new_level_covariances(table, theta)
    loadings = [new.root.T @ (new.loadings.T @ in_eta[k]) for k, new in news]
    return sum((each.T @ each for each in loadings), np.zeros((in_eta.shape[-1],) * 2))


def _unshared(fit: Fit, table: Table, shares: Floats, variances: Floats) -> Floats:
    """Return, for each predictor and row, the share of the rows' `variances` (K, n) that cancels from their average."""
    columns, theta = fit.structure.columns, fit.uncertainty.widening.theta
    rows, unshared = fit.structure.project(table, theta)[0], np.zeros(variances.shape)
    for k in np.flatnonzero(variances.any(axis=1)).tolist():
        in_eta = np.zeros((len(variances), *shares.T.shape))
        in_eta[k], gradients = shares.T, columns.at(fit.x).from_raw(rows.matrix(k, columns.raw_size).T @ shares.T)
        shared = gradients.T @ fit.uncertainty.times(gradients) + new_level_covariance(fit, table, in_eta, theta)
        unshared[k] = (1 - shared.diagonal() / (shares @ variances[k]).clip(1e-300)).clip(0, 1) @ (shares > 0)
    return unshared


def population_variance(fit: Fit, placed: Placed, table: Table, theta: Floats) -> Floats | float:
    """Return a term's variance between groups. A series or a map has none, so its own values are its population."""
    if (variance := placed.block.population_variance(table, theta[placed.parameters])) is not None:
        return variance
    return float(np.mean(np.square(fit.means([placed])) + fit.variances(fit.report([placed]))))
