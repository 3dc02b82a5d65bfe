"""Cox's (1972) partial likelihood, whose rows are coupled through their risk sets."""

from collections.abc import Callable
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse

from nestla.engines.likelihoods.base import QuadraticApproximation, RowTerms, Sensitivity
from nestla.engines.likelihoods.episodes import Episodes, Risks
from nestla.engines.likelihoods.passes import PassLikelihood
from nestla.engines.likelihoods.small_strata import SmallStrata
from nestla.families.curves import FollowUp
from nestla.model.problem import Problem
from nestla.numerics.arrays import Floats, Ints
from nestla.numerics.linalg.arrow import pairs_within_rows
from nestla.numerics.runtime.threads import parallel_map
from nestla.terms.follow_up import Levels

_CHUNK_NUMBERS = 2**16  # Larger chunks of a matrix spend less time in Python, and smaller ones stay in the cache.


class Periods(NamedTuple):
    """The e steps, divided into runs that each have a coefficient for the level of the baseline."""

    columns: Ints  # (levels,): the raw column of each coefficient
    of_steps: Ints  # (e,)
    roots: Floats  # (levels,): the root of the events in each, or 1 if it has none
    averaging: sparse.csr_array  # (levels, e)


class Prepared:
    """All that the passes over a problem's rows share."""

    def __init__(self, problem: Problem, follow_up: FollowUp) -> None:
        structure, self._pattern = problem.structure, problem.pattern
        chunks = problem.each(lambda chunk: chunk)
        offset = np.concatenate([chunk.offset[0] for chunk in chunks])
        episodes = self.episodes = Episodes(structure, follow_up, [chunk.rows for chunk in chunks], offset)
        index, block = next((j, p.block) for j, p in enumerate(structure.blocks) if isinstance(p.block, Levels))
        factors, rows = block.closed_factors, episodes.rows
        strata = factors[0].codes(follow_up.table)[rows] if factors else np.zeros(rows.size, dtype=np.int64)
        self.strata: Ints = strata[episodes.sets.examples]  # of each step
        self.periods = _periods(episodes, self.strata, block, structure.columns.raw_starts[index])
        self.sparse = episodes.sparse  # with the levels of the strata, if those are sparse
        if (periods := self.periods) and not structure.columns.in_border[index]:
            own = 1 / periods.roots[strata], periods.columns[strata], np.arange(rows.size + 1)
            self.sparse = self.sparse + sparse.csr_array(own, self.sparse.shape)
        self.small = None
        if follow_up.strata is not None and follow_up.touched is not None and follow_up.touched.nnz:
            self.small = SmallStrata(episodes, follow_up.strata[rows], follow_up.touched, problem.pattern)

    @cached_property
    def pairs(self) -> sparse.csr_array:
        """Return the matrix (sparse entries, n) that takes weights W to ZᵀWZ on the pattern."""
        matrix = self.sparse.copy()
        matrix.sum_duplicates()
        row, first, second = pairs_within_rows(matrix.indptr, np.diff(matrix.indptr))
        row, first, second = (each[first >= second] for each in (row, first, second))
        entries = self._pattern.locate(*(matrix.indices[at].astype(np.int64) for at in (first, second)))
        products = matrix.data[first] * matrix.data[second]
        return sparse.csr_array((products, (entries, row)), (self._pattern.rows.size, matrix.shape[0]))


def _periods(episodes: Episodes, strata: Ints, block: Levels, start: int) -> Periods | None:
    """Divide the steps of each stratum into the block's periods, with equally many in each."""
    if not block.periods:
        return None
    counts, sets = np.bincount(strata), episodes.sets
    order = np.argsort(strata, kind="stable")
    places = np.empty(strata.size, dtype=np.int64)
    places[order] = np.arange(strata.size) - (np.cumsum(counts) - counts)[strata[order]]
    levels = block.periods * strata + block.periods * places[sets.heads] // counts[strata]
    totals = np.bincount(levels, sets.events, block.size)
    averaging = sparse.csr_array(
        (sets.events / totals[levels], (levels, np.arange(levels.size))), (block.size, levels.size)
    )
    return Periods(start + np.arange(block.size), levels, np.sqrt(np.where(totals > 0, totals, 1)), averaging)


class PartialLikelihood(PassLikelihood):
    """The partial likelihood with Efron's (1977) ties. A pass is linear in the rows.

    Its information is XᵀWX - Σ mₖmₖᵀ, where W holds the expected events and mₖ is the mean row of X in risk set k. The
    sum is dense, which among thousands of frailties would cost their cube. But mₖ changes slowly with time. So a model
    with random terms gets a coefficient a for each of a few periods, whose density given the rest is

        a ~ N(-√D g, 1),     with g the mean of log Σ exp(η) over the period's D risk sets.

    That changes no other coefficient's posterior, and it cancels the period's mean from the sum. What is left of the
    sum is small, and only its part among the sparse coefficients is left out of the Hessian, which so stays positive.
    Values and gradients are exact. So is the Hessian of a small stratum, and of a model with no sparse term.
    """

    def __init__(self, problem: Problem) -> None:
        super().__init__(problem)
        follow_up = problem.dependence
        assert isinstance(follow_up, FollowUp)
        if follow_up.prepared is None:
            follow_up.prepared = Prepared(problem, follow_up)
        self.prepared: Prepared = follow_up.prepared
        self._episodes, self._periods = self.prepared.episodes, self.prepared.periods
        self._edge = problem.pattern.sparse_size

    def risks(self, x: Floats) -> Risks:
        """Return the episodes' risks at x."""
        return self._episodes.at(self._episodes.predictor(self._design.columns.to_raw(x)))

    def deviance(self, x: Floats, theta: Floats) -> float:
        return -2 * self.risks(x).log_likelihood

    def _together(self, *tasks: Callable[[], Any]) -> list[Any]:
        """Return the results of some tasks, which share the cores if the design is large enough for that to pay."""
        is_large = self._episodes.border.size > _CHUNK_NUMBERS
        return parallel_map(lambda task: task(), tasks) if is_large else [task() for task in tasks]

    def scores(self, x: Floats, theta: Floats) -> Floats:
        return self._episodes.by_row(self._episodes.events - self.risks(x).expected)[None]

    def _gaps(self, raw: Floats, risks: Risks) -> Floats:
        """Return how far each level is from its conditional mean."""
        assert self._periods
        return raw[self._periods.columns] + self._periods.roots * (self._periods.averaging @ risks.log_totals)

    def _value_and_gradient(self, raw: Floats, risks: Risks, expected: Floats | None = None) -> tuple[float, Floats]:
        episodes, periods = self._episodes, self._periods
        if periods is None:
            expected = risks.expected if expected is None else expected
            return risks.log_likelihood, episodes.multiply_transposed(episodes.events - expected)
        gaps = self._gaps(raw, risks)
        expected = risks.shared_out(episodes.sets.events * (1 + gaps / periods.roots)[periods.of_steps])
        gradient = episodes.multiply_transposed(episodes.events - expected)
        gradient[periods.columns] = -gaps
        return risks.log_likelihood - 0.5 * float(gaps @ gaps), gradient

    def centred(self, means: Floats) -> Floats:
        """Return values (e, c) less their means within any periods."""
        if not (periods := self._periods):
            return means
        averages = np.take(periods.averaging @ means, periods.of_steps, axis=0)
        return np.subtract(means, averages, out=averages)

    def baseline_gradients(self, centred: Floats) -> Floats:
        """Return the gradient (e, border) of the log of each step's baseline hazard, given the `centred` means."""
        gradients, periods = -centred, self._periods
        if periods and periods.columns[0] >= self._edge:
            own = periods.columns[periods.of_steps] - self._edge
            gradients[np.arange(own.size), own] = 1 / periods.roots[periods.of_steps]
        return gradients

    def _pass(self, x: Floats, theta: Floats, convex: bool) -> QuadraticApproximation:
        episodes, periods, edge, pattern = self._episodes, self._periods, self._edge, self._problem.pattern
        raw, border, events = self._design.columns.to_raw(x), episodes.border, episodes.sets.events
        risks = episodes.at(episodes.predictor(raw))
        expected = risks.expected
        means, (value, gradient) = self._together(
            lambda: risks.means(border), lambda: self._value_and_gradient(raw, risks, expected)
        )
        hessian, panel = np.empty(pattern.length), np.empty((raw.size, border.shape[1]))
        entries, in_x = pattern.split(hessian)
        panel[edge:] = _gram(border, expected) - _gram(centred := self.centred(means), events)
        if edge:
            design = self.prepared.sparse
            panel[:edge] = np.add(
                *self._together(
                    lambda: design.T @ risks.shared_out(events, self.baseline_gradients(centred)),
                    lambda: design.T @ (border * expected[:, None]),
                )
            )
            entries[:] = self.prepared.pairs @ expected
        if small := self.prepared.small:
            small.subtract_products(entries, self.centred(risks.means(small.design)))
        if periods and periods.columns[0] >= edge:
            panel[periods.columns] = periods.roots[:, None] * (periods.averaging @ means)
            panel[edge:, periods.columns - edge] = panel[periods.columns].T
        in_x[:] = self._design.columns.at(x).panel_from_raw(panel)
        if periods:
            own = self._levels
            hessian[pattern.locate(own, own)] = 1
        return self._approximation(x, value, gradient, hessian, convex)

    @cached_property
    def _levels(self) -> Ints:
        [placed] = self._problem.structure.in_role("nuisance")
        return np.arange(placed.coefficients.start, placed.coefficients.stop)

    def averaged(self, x: Floats, theta: Floats, covariance: Floats) -> QuadraticApproximation:
        """Return the approximation at x, with the levels at their conditional means."""
        if self._periods:
            x, gaps = x.copy(), self._gaps(self._design.columns.to_raw(x), self.risks(x))
            x[self._levels] -= gaps
        return self.quadratic_at(x, theta)

    def sensitivity(self, at: QuadraticApproximation, theta: Floats, covariance: Floats) -> Sensitivity:
        """Differentiate tr(ΣH) / 2, by ∂(Pf)ₖ/∂ηᵢ = Pₖᵢ (fᵢ - (Pf)ₖ) for each mean over the risk sets that it holds."""
        episodes, edge, pattern = self._episodes, self._edge, self._problem.pattern
        risks, border, events = self.risks(at.x), episodes.border, episodes.sets.events
        (entries, panel), columns = pattern.split(covariance), self._design.columns.at(at.x)
        panel = columns.panel_to_raw(panel)
        # The products are the rows of XΣ, in the border's columns.
        means, products = self._together(lambda: risks.means(border), lambda: border @ panel[edge:])
        variances, mean_products = _row_dots(border, products), means @ panel[edge:]

        def parts_of(design: Floats, own_means: Floats, multipliers: Floats) -> list[Floats]:
            """Return the parts in η and in the steps of the gradient of Σ multipliersₖᵀ own_meansₖ over the events."""
            return [_row_dots(design, risks.shared_out(events, multipliers)), _row_dots(multipliers, own_means)]

        parts: list[Callable[[], list[Floats]]] = []
        if edge:
            across = self.prepared.sparse @ panel[:edge]
            doubled = entries * np.where(pattern.rows == pattern.cols, 1, 2)
            variances += 2 * _row_dots(border, across) + doubled @ self.prepared.pairs
            products += across
            mean_products += (mean_across := risks.means(across))
            parts.append(lambda: parts_of(border, means, -self.centred(mean_across)))
        if small := self.prepared.small:
            within = risks.means(small.design)
            parts.append(lambda: parts_of(small.design, within, -small.multiply(entries, self.centred(within))))
        parts.append(lambda: parts_of(products, mean_products, self.baseline_gradients(self.centred(means))))
        parts.append(lambda: [0.5 * variances * risks.expected, 0.5 * risks.means(variances[:, None])[:, 0]])
        in_eta, in_steps = map(sum, zip(*self._together(*parts), strict=True))
        gradient = columns.from_raw(episodes.multiply_transposed(in_eta - risks.shared_out(events * in_steps)))
        found = Sensitivity(gradient, np.zeros((0, at.x.size)), *np.zeros((3, 0)))
        return self._through_bounds(found, at, covariance)

    def row_terms(
        self, x: Floats, theta: Floats, directions: Floats, covariance: Floats | None
    ) -> Callable[[Ints], RowTerms]:
        """Return the score residuals of Lin and Wei (1989). A row's information is that at its mean risk set."""
        episodes, periods, sets, risks = self._episodes, self._periods, self._episodes.sets, self.risks(x)
        raw = self._design.columns.at(x).to_raw(directions[: x.size])
        own = episodes.border @ raw[self._edge :] + self.prepared.sparse @ raw[: self._edge]
        of_baseline = -self.centred(risks.means(own))
        if periods and periods.columns[0] >= self._edge:
            of_baseline += (raw[periods.columns] / periods.roots[:, None])[periods.of_steps]
        np.add.at(of_ties := np.zeros(of_baseline.shape), sets.heads, of_baseline * sets.shares[:, None])
        expected = risks.expected
        weighted = own * expected[:, None] + risks.shared_out(sets.events, of_baseline)
        scores = episodes.by_row(episodes.events[:, None] * (own + of_ties[sets.slots]) - weighted)
        weighted = episodes.by_row(weighted)
        loadings = weighted / episodes.by_row(expected).clip(1e-100)[:, None]
        return lambda rows: RowTerms(scores[rows], loadings[rows, None], weighted[rows, None])

    def values_and_gradients(self, xs: Floats, theta: Floats) -> tuple[Floats, Floats, Floats]:
        episodes, raws = self._episodes, self._design.columns.to_raw(xs).T
        found = (self._value_and_gradient(raw, episodes.at(episodes.predictor(raw))) for raw in raws)
        values, gradients = map(np.array, zip(*found, strict=True))
        return *self._values_in_x(xs, values, gradients), np.zeros((0, len(raws)))


def _gram(matrix: Floats, weights: Floats) -> Floats:
    """Return MᵀWM for a matrix (n, c) and `weights` (n,) that are not negative but for rounding."""
    roots, step = np.sqrt(weights.clip(0))[:, None], max(_CHUNK_NUMBERS // matrix.shape[1], matrix.shape[1])

    def of_chunk(start: int) -> Floats:
        scaled = matrix[start : start + step] * roots[start : start + step]
        return scaled.T @ scaled

    return np.asarray(sum(parallel_map(of_chunk, range(0, len(matrix), step))))


def _row_dots(first: Floats, second: Floats) -> Floats:
    return np.einsum("ij,ij->i", first, second)  # On short rows it is several times quicker than vecdot.
