"""This module whitens correlated residuals, and scores each row against its prediction from all the others."""

from typing import NamedTuple

import numpy as np
from scipy import sparse
from scipy.special import ndtr

from nestla.data.table import Table
from nestla.engines.fitting.fit import Fit
from nestla.engines.likelihoods.correlated import CorrelatedLikelihood
from nestla.model.problem import Problem
from nestla.model.response import observe
from nestla.numerics.arrays import Floats
from nestla.numerics.calculus.jet import Jet
from nestla.results.checking.cavity import LEAST_SHARE
from nestla.results.correlated.rows import CombinedRows, LinearisedRows, required_correlation, response_theta


class Whitened:
    """The residuals of n rows, made independent at the estimates, as nlme's normalised residuals are."""

    def __init__(self, fit: Fit, table: Table) -> None:
        """Take rows that have a response. A sample of them may hold one twice."""
        _, distinct, self._copies = np.unique(table.positions, return_index=True, return_inverse=True)
        table, description = table.take(distinct), fit.structure.description
        self._is_known = np.isfinite(LinearisedRows.of(fit, table, observe(description, table)).eta)
        self._fit, self._table = fit, table.take(self._is_known)
        self._rows = rows = LinearisedRows.of(fit, self._table, observations := observe(description, self._table))
        self._covariance = required_correlation(fit, "").rows_of(self._table).at(response_theta(fit))
        mean = fit.family.link_function.mean(Jet.variable(rows.eta, 0, 1))
        self._values = self._covariance.whiten((observations.y - mean.value) / rows.scale)
        self._dmean_deta = sparse.diags_array(mean[0] / rows.scale)

    @property
    def residuals(self) -> Floats:
        return self._in_all_rows(self._values)

    def studentised(self, are_fitted: bool) -> Floats:
        """Return the fields (5, n) of `QuantileResiduals`, whose scores allow for the error of the estimates.

        Whitened rows are independent, so one that `are_fitted` is compared with what the other whitened rows predict.
        """
        fit, (eta, design, new_level_variance, _), whiten = self._fit, self._rows, self._covariance.whiten
        combined = CombinedRows(fit, design, whitened := sparse.csr_array(whiten(self._dmean_deta @ design)))
        leverage, variance = combined.covariances(whitened, whitened), combined.covariances(design, design)
        if are_fitted:
            share, pull = (
                np.where(1 - leverage > LEAST_SHARE, 1 - leverage, np.nan),
                combined.covariances(design, whitened),
            )
            found = self._values / np.sqrt(share), eta - pull * self._values / share, variance + pull**2 / share
        else:
            for k, (loadings, root) in fit.structure.new_level_covariances(self._table, fit.theta):
                leverage += 0 if k else (whiten(self._dmean_deta @ loadings) @ root).power(2).sum(axis=1)
            found = self._values / np.sqrt(1 + leverage), eta, variance + new_level_variance
        return self._in_all_rows(np.array([eta, *found[:2], np.sqrt(found[2].clip(0)), 0 * eta]))

    def _in_all_rows(self, values: Floats) -> Floats:
        whole = np.full((*values.shape[:-1], self._is_known.size), np.nan)
        whole[..., self._is_known] = values
        return whole[..., self._copies]


class _NormalTerms(NamedTuple):
    """Log densities `level - t² / 2`, where each t is normal under the posterior. All have the shape (n,)."""

    level: Floats
    mean: Floats
    variance: Floats

    @property
    def at_mean(self) -> Floats:
        return self.level - 0.5 * self.mean**2

    @property
    def expected(self) -> Floats:
        return self.at_mean - 0.5 * self.variance


def correlated_criteria(problem: Problem, fit: Fit) -> Floats:
    """Return each row's terms of the criteria at one θ, (8, n), in closed form given any predicted sigma.

    A row's density is conditional on all the others (Bürkner, Gabry and Vehtari 2021). Those densities do not multiply
    to the likelihood, so DIC is taken from the whitened rows.
    """
    z, jacobian, level, covariance = CorrelatedLikelihood(problem).linearised(fit.mode.x, fit.theta)
    sds = covariance.conditional_sds
    solved, whitened = sparse.diags_array(sds) @ covariance.solve(jacobian), covariance.whiten(jacobian)
    combined = CombinedRows(Fit(fit.mode, fit.record.given_theta()), solved, whitened)
    own = _NormalTerms(level - np.log(sds), sds * covariance.solve(z), combined.covariances(solved, solved))
    joint = _NormalTerms(
        level + 0.5 * covariance.entries.log_det / z.size,
        covariance.whiten(z),
        combined.covariances(whitened, whitened),
    )
    share = (1 - own.variance).clip(1e-12)
    return np.array(
        [
            joint.at_mean,
            joint.expected,
            own.expected,
            own.variance * (0.5 * own.variance + own.mean**2),
            own.level - 0.5 * (np.log1p(own.variance) + own.mean**2 / (1 + own.variance)),
            own.level + 0.5 * (np.log(share) - own.mean**2 / share),
            ndtr(own.mean / np.sqrt(share)),
            share > LEAST_SHARE,
        ]
    )
