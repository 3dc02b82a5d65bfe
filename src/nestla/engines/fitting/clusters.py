"""This module computes sandwich errors over clusters (Liang and Zeger 1986), corrected for small samples.

It works in directions in which the model's information is the identity. There a cluster with the score u and the share
M of the information adds (I - M)^-½ u to the sandwich, which is CR2 (Bell and McCaffrey 2002). That has the
covariance M, and -EE' with another cluster's, where E = M(I - M)^-½. One error for each cluster, of about √2 E if its
share is slight, gives nearly their degrees of freedom, and exactly so in a balanced design.

Effects that each lie within one cluster are integrated out, so their prior counts as part of that cluster's likelihood.
The prior of any other penalised term keeps the variance that the model gives it.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from scipy import linalg, sparse

from nestla.data.table import Table
from nestla.engines.fitting.adjustment import Adjustment, loadings_of
from nestla.engines.fitting.fit import Fit
from nestla.engines.laplace.newton import Mode
from nestla.engines.likelihoods.base import RowTerms
from nestla.engines.likelihoods.choice import pass_likelihood_of
from nestla.errors import DataContractError, UnsupportedEngineError
from nestla.formula.expressions import evaluate
from nestla.model.problem import Problem
from nestla.numerics.arrays import Floats, Ints, Mask
from nestla.terms.residuals.base import CorrelatedRows

# A cluster with a smaller share of the information is corrected as if that had rank one, which spares its eigenvalues.
# A higher limit is quicker, and errs by about an eighth of its square.
_SLIGHT_SHARE = 0.1
# Beyond this share a direction rests on one cluster, whose score says nothing of it, so it keeps the model's variance.
_WHOLE_SHARE = 0.99
# The most directions of error that are kept. More make large degrees of freedom more exact, and predictions slower.
_MOST_ERRORS = 120
# Those are dropped that together could not lower any degrees of freedom to this. A higher limit keeps more of them.
_AMPLE_DF = 2000
# Larger batches of clusters make fewer calls, and take more memory.
_BATCH_NUMBERS = 2**21
# The most clusters times squared directions that are taken on, which is about a minute's work.
_MOST_WORK = 3e9


def cluster_sandwich(problem: Problem, fit: Fit, table: Table) -> Adjustment:
    """Return the adjustment that turns a fit's covariance into a sandwich, over its clusters or else its rows."""
    mode, size = fit.mode, fit.x.size
    codes, copies = _clusters(problem, table)
    owners = _owners(problem, codes)
    inner = np.flatnonzero(owners >= 0)
    _require_feasible(problem, owners == -1, copies.size)
    loadings = loadings_of(mode, owners == -1)
    x = np.ascontiguousarray(loadings[:size])
    of_prior = mode.prior.multiply(x)[inner]
    claimed = x.T @ problem.pattern.multiply(mode.point.quadratic.hessian, x) + x[inner].T @ of_prior
    if not (inner.size or problem.dependence):
        loadings = np.hstack([loadings, _auxiliary_loadings(fit)])
    covariance = _spread_of(problem, mode, owners >= 0) if inner.size and not fit.record.is_joint_mode else None
    of_rows = pass_likelihood_of(problem).row_terms(mode.x, mode.theta, loadings, covariance)
    pulls = mode.prior.penalty(mode.x)[1][inner, None]
    of_effects = RowTerms(-pulls * x[inner], x[inner, None], of_prior[:, None])

    width = loadings.shape[1]
    (meat, information), errors = np.zeros((2, width, width)), _Errors(width, copies.size)
    squares, waiting = np.zeros((width, width)), []
    for batch, rows, effects in _batches(codes, owners[inner], width):
        parts = of_rows(rows.ravel()), (each[effects.ravel()] for each in of_effects)
        scores, left, right = (
            np.concatenate([each.reshape(batch.size, -1, width) for each in same], axis=1)
            for same in zip(*parts, strict=True)
        )
        count = copies[batch, None, None]
        shares = left.mT @ right / count
        corrected, error, kept, large = _corrected(scores.sum(axis=1) / count[:, 0], shares, left)
        meat += (corrected * count[:, 0]).T @ corrected + kept
        information += (shares * count).sum(axis=0)
        slight = (np.sqrt(2 * count) * error)[~large.among]
        errors.add(batch[~large.among], slight)
        # A pair of clusters covaries twice, and a large one takes both parts of its pairs with slight ones.
        squares += np.tensordot(slight, slight, ([0, 1], [0, 1])) + large.squares(count[large.among])
        waiting.append((batch[large.among], large))
    for batch, large in waiting:
        errors.add(batch, np.sqrt(2 * copies[batch, None, None]) * large.errors(squares))
    information[: len(claimed), : len(claimed)] = claimed
    return Adjustment(loadings, meat - (information + information.T) / 2, errors.directions(), copies.size)


def _clusters(problem: Problem, table: Table) -> tuple[Ints, Floats]:
    """Return each row's cluster (n,), and how many clusters each stands for. A row's copies are clusters too."""
    description, subjects = problem.structure.description, _subjects(problem)
    if (cluster := description.estimator.cluster) is None:
        if subjects is not None:
            return subjects, np.ones(subjects.max() + 1)
        return np.arange(len(table)), np.maximum(description.frequencies_in(table), np.ones(len(table)))
    column = evaluate(cluster, table)
    if len(levels := column.distinct()) < 2:
        raise DataContractError(f"Sandwich errors need two or more clusters, but '{cluster.text}' has one level.")
    codes = column.match(levels).astype(np.int64)
    if subjects is not None and np.unique(subjects * len(levels) + codes).size > subjects.max() + 1:
        raise DataContractError(
            f"The rows that {description.family.dependence_label} joins must share a cluster, but '{cluster.text}' "
            "varies among them. Cluster by the subjects, or by groups of whole subjects."
        )
    return codes, np.ones(len(levels))


def _subjects(problem: Problem) -> Ints | None:
    """Return each row's subject (n,), if the residuals are correlated within several of those."""
    rows = problem.dependence
    return rows.arrangement.subjects if isinstance(rows, CorrelatedRows) and rows.arrangement.subjects.any() else None


def _owners(problem: Problem, codes: Ints) -> Ints:
    """Return each coefficient's cluster (p,) if its whole term is nested in them, -2 if it has no rows, and else -1."""
    columns, owners = problem.design.columns, np.full(problem.pattern.size, -1)
    designs = [problem.raw_design(k).tocsc() for k in range(problem.response.predictors)]
    for (block, k, coefficients, _), start in zip(problem.structure.blocks, columns.raw_starts, strict=True):
        if not block.basis and (block.is_random or block.role != "smooth"):
            rows, places = designs[k][:, start : start + block.size].nonzero()
            # Coefficients that the prior links must share their cluster.
            links = np.ones(block.precision.rows.size), (block.precision.rows, block.precision.cols)
            count, components = sparse.csgraph.connected_components(
                sparse.coo_array(links, (block.size,) * 2), directed=False
            )
            found = np.full(count, -2)
            found[components[places]] = codes[rows]
            if (found[components[places]] == codes[rows]).all():
                owners[coefficients] = found[components]
    return owners


def _spread_of(problem: Problem, mode: Mode, is_inner: Mask) -> Floats:
    """Return Σ among the predictors that have effects to integrate out. The scores are averaged over no others."""
    structure = problem.structure
    predictors = {placed.predictor for placed in structure.blocks if is_inner[placed.coefficients].any()}
    is_spread = structure.mask_of(placed for placed in structure.blocks if placed.predictor in predictors)
    return mode.covariance * problem.pattern.is_among(is_spread)


def _require_feasible(problem: Problem, is_shared: Mask, count: int) -> None:
    if not (shared := [placed.block for placed in problem.structure.blocks if is_shared[placed.coefficients].any()]):
        raise DataContractError("Each coefficient lies within one cluster, so the clusters cannot show its error.")
    if count * float(is_shared.sum()) ** 2 > _MOST_WORK:
        block = max(shared, key=lambda block: block.size)
        raise UnsupportedEngineError(
            f"A sandwich over {count:,} clusters is too much work beside the {block.size:,} coefficients of "
            f"'{block.name}', which are not nested in them. Cluster by that term's groups, or use robust=True."
        )


def _auxiliary_loadings(fit: Fit) -> Floats:
    """Return the directions (p + m, a) of the auxiliary parameters' error, if the coefficients follow it."""
    uncertainty, count = fit.record.theta_uncertainty, len(fit.structure.response.parameters)
    if not (uncertainty and uncertainty.x.any() and uncertainty.theta[:count].any()):
        return np.zeros((fit.x.size + fit.theta.size, 0))
    return np.asarray(np.vstack([uncertainty.x, uncertainty.theta]) @ linalg.orth(uncertainty.theta[:count].T))


def _batches(codes: Ints, owners: Ints, width: int) -> Iterator[tuple[Ints, Ints, Ints]]:
    """Yield some clusters (c,) of one size, and a row of a matrix for each with its rows, and with its effects."""
    sizes = np.array([np.bincount(each, minlength=codes.max() + 1) for each in (codes, owners)])
    orders, starts = [np.argsort(each, kind="stable") for each in (codes, owners)], sizes.cumsum(axis=1) - sizes
    kinds = sizes[0] * (sizes[1].max() + 1) + sizes[1]
    by_kind = np.argsort(kinds, kind="stable")
    for alike in np.split(by_kind, 1 + np.flatnonzero(np.diff(kinds[by_kind]))):
        own = sizes[:, alike[0]]
        step = max(_BATCH_NUMBERS // (width * (width + own.sum())), 1)
        for batch in np.split(alike, range(step, alike.size, step)):
            rows, effects = (orders[j][starts[j, batch, None] + np.arange(own[j])] for j in range(2))
            yield batch, rows, effects


class _Large(NamedTuple):
    """The clusters of a batch whose shares are not slight, with the eigenvalues (c, s) and vectors (c, k, s) of M."""

    among: Mask
    values: Floats
    vectors: Floats

    @property
    def _squared(self) -> Floats:
        return np.square(self.values) / (1 - self.values.clip(0, _WHOLE_SHARE))

    def squares(self, copies: Floats) -> Floats:
        """Return the sum (k, k) of E², where each cluster counts `copies` (c, 1, 1) times."""
        return np.tensordot(copies * self.vectors * self._squared[:, None], self.vectors, ([0, 2], [0, 2]))

    def errors(self, squares: Floats) -> Floats:
        """Return the roots (c, k, k) of M² + ESE, where S is the `squares` of all clusters less its own."""
        others = ((self.vectors * (squares @ self.vectors)).sum(axis=1) - self._squared).clip(0)
        # A cluster's error can covary with no more variance than the others have left.
        sizes = np.sqrt(np.minimum(np.square(self.values) + self._squared * others, np.abs(self.values)))
        return self.vectors * sizes[:, None] @ self.vectors.mT


def _corrected(scores: Floats, shares: Floats, spans: Floats) -> tuple[Floats, Floats, Floats, _Large]:
    """Return (I - M)^-½ u (c, k), E (c, k, k) where M is slight, the directions that one cluster holds, and the rest.

    Those directions are summed as a projection (k, k). The rows of `spans` (c, s, k) span each cluster's share M.
    """
    norms = np.linalg.norm(shares, axis=(1, 2))
    typical = (norms**2 / np.trace(shares, axis1=1, axis2=2).clip(1e-300)).clip(1e-8, _SLIGHT_SHARE)[:, None]
    inflation = (1 - typical) ** -0.5
    corrected = scores + (inflation - 1) / typical * np.matvec(shares, scores)
    errors, large = shares * inflation[..., None], norms > _SLIGHT_SHARE
    basis = np.linalg.qr(spans[large].mT)[0]
    values, vectors = np.linalg.eigh(basis.mT @ shares[large] @ basis)
    vectors, inflation = basis @ vectors, (1 - values.clip(0, _WHOLE_SHARE)) ** -0.5
    corrected[large] = scores[large] + np.matvec(vectors, (inflation - 1) * np.vecmat(scores[large], vectors))
    whole = vectors.mT[values > _WHOLE_SHARE]
    return corrected, errors, whole.T @ whole, _Large(large, values, vectors)


class _Errors:
    """This sums the clusters' errors into fewer, which give the same total of squares to any quadratic form.

    That is exact with few clusters or few directions. Otherwise their mean is exact, and their deviations from it are
    added with random signs (Charikar, Chen and Farach-Colton 2002).
    """

    def __init__(self, width: int, count: int) -> None:
        self._triangle, self._width, self._count = np.triu_indices(width), width, count
        size = self._triangle[0].size
        self._is_exact = size <= _MOST_ERRORS
        kept = 0 if self._is_exact else min(count, _MOST_ERRORS, 1 + _BATCH_NUMBERS // size)
        self._sums, self._total = np.zeros((kept, size)), np.zeros(size)
        if not self._is_exact:
            signs, every = np.random.default_rng(0).choice([-1.0, 1.0], count), np.arange(count)
            self._sketch = sparse.csc_array((signs, (every % kept, every)))

    def add(self, clusters: Ints, errors: Floats) -> None:
        """Add the errors (c, k, k) of the clusters with these numbers."""
        flat = errors[:, *self._triangle]
        if self._is_exact:
            self._sums = np.asarray(np.linalg.qr(np.vstack([self._sums, flat]), mode="r"))
        else:
            self._sums += self._sketch[:, clusters] @ flat
            self._total += flat.sum(axis=0)

    def directions(self) -> Floats:
        """Return the errors (r, k, k) that matter, the greatest first."""
        flat, mean = self._sums, self._total / self._count
        if not self._is_exact:
            flat = np.vstack([self._count**0.5 * mean, flat - np.outer(self._sketch.sum(axis=1), mean)])
        squares, vectors = np.linalg.eigh(flat @ flat.T)
        is_kept = squares.cumsum() > min(1 / _AMPLE_DF, 1e-3 * squares[-1])
        errors = np.empty((is_kept.sum(), self._width, self._width))
        errors[:, *self._triangle] = errors.mT[:, *self._triangle] = (vectors.T[is_kept] @ flat)[::-1]
        return errors
