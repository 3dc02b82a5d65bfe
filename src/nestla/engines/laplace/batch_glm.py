"""Newton's method for a batch of responses that share a design of fixed effects, in a family with no hyperparameters.

The log-likelihood is concave, so any search finds the one mode that a single fit would. Full steps are taken, and a
response that would need a line search, or that may be separated, is left for a single fit.
"""

from collections.abc import Sequence

import numpy as np
from scipy import sparse

from nestla.engines.laplace.batch import BATCH_NUMBERS, BatchFit, is_flat, is_plain
from nestla.families.base import Family, Observations
from nestla.model.problem import Problem
from nestla.numerics.arrays import Floats, Ints
from nestla.numerics.linalg.arrow import pairs_within_rows
from nestla.numerics.linalg.stacked import StackAnalysis, StackedCholesky

# A finite mode takes about five steps, and separation takes dozens. More steps leave fewer to be fitted alone.
_MOST_STEPS = 12
# A step that would gain less than this is the last. A larger gain would leave the Hessian further from the mode's.
_LAST_GAIN = 1e-16
# Without the vague prior no coefficient may move by more units than this. It is far below what counts as separation.
_MOST_DRIFT = 1e-4
# With more products in a pass than this, a single fit spends little in Python, and its kernels are quicker.
_MOST_PRODUCTS = 5e5
_DENSITY_PRODUCTS = 25  # a row's density costs about as much as this many of its products
_ROW_ARRAYS = 8  # about how many numbers a step holds for each row


def has_unitless_predictor(family: Family) -> bool:
    """Return whether the responses set neither the origin nor the unit of the first predictor."""
    return family.link != "identity" and family.link_function.is_increasing


class GlmBatches:
    """What all batches of responses share: the design X, and the map from the rows' weights W to XᵀWX."""

    def __init__(self, problem: Problem) -> None:
        self._problem, self._design, prior = problem, problem.raw_design(0), problem.prior
        design, pattern = self._design, problem.pattern
        row, first, second = pairs_within_rows(design.indptr, np.diff(design.indptr))
        row, first, second = (each[first <= second] for each in (row, first, second))
        ends = design.indices[first], design.indices[second]
        self._analysis = StackAnalysis(
            pattern, np.bincount(pattern.locate(*ends), minlength=pattern.length), prior.positions
        )
        products = design.data[first] * design.data[second], (self._analysis.locate(*ends), row)
        self._products = sparse.csr_array(products, (self._analysis.length, design.shape[0]))
        self._vague = np.bincount(prior.layout.flat, prior.vague, pattern.size)
        self._diagonal = self._analysis.locate(*np.diag_indices(pattern.size))

    @classmethod
    def of(cls, problem: Problem) -> "GlmBatches | None":
        """Return None unless the problem is such a model, and is small enough for Python's share to matter."""
        structure, family = problem.structure, problem.response.family
        is_suited = is_plain(problem) and all(is_flat(placed.block) for placed in structure.blocks)
        is_suited &= family.is_concave and family.has_independent_rows and not family.auxiliaries
        is_suited &= has_unitless_predictor(family) and structure.description.sampling_scale is None
        is_small = problem.totals.rows * (problem.pattern.border_size**2 + _DENSITY_PRODUCTS) < _MOST_PRODUCTS
        return cls(problem) if is_suited and is_small and structure.blocks else None

    def size(self, combinations: int) -> int:
        """Return how many responses to fit at once."""
        rows, size = self._design.shape
        return max(BATCH_NUMBERS // max(self._analysis.length, combinations * size, _ROW_ARRAYS * rows), 1)

    @np.errstate(all="ignore")
    def fit(self, responses: Sequence[Observations], offset: Floats, combinations: Floats) -> BatchFit:
        """Fit k responses with an offset (n,), and combine their x by (q, p)."""
        count, response, none = len(responses), self._problem.response, np.zeros(0)
        fields = [_stacked(values, offset.size) for values in zip(*responses, strict=True)]

        def rows_of(chosen: Ints) -> Observations:
            return Observations._make(
                field[chosen].ravel() if isinstance(field, np.ndarray) else field for field in fields
            )

        def system_at(chosen: Ints) -> tuple[StackedCholesky, Floats]:
            rows, eta = rows_of(chosen), (self._design @ x[chosen].T).T + offset
            density = response.log_density(rows, eta.reshape(1, -1), none, 2)
            is_valid = np.isfinite(density.value.reshape(eta.shape).sum(axis=1, keepdims=True))
            factor, gradient = self._sums(density[0] * rows.frequency, -density[0, 0] * rows.frequency)
            return factor, np.where(is_valid, gradient - self._vague * x[chosen], np.nan)

        active, is_settled = np.arange(count), np.zeros(count, dtype=bool)
        [targets], [weights] = response.pilot(rows_of(active))
        factor, gradient = self._sums(weights * (targets - np.tile(offset, count)), weights)
        x = factor.solve(gradient[:, None])[:, 0]
        for _ in range(_MOST_STEPS):
            factor, gradient = system_at(active)
            step = factor.solve(gradient[:, None])[:, 0]
            x[active] += step
            gain = 0.5 * np.vecdot(step, gradient) + 0 * factor.log_det
            is_settled[active] = gain < _LAST_GAIN
            if not (active := active[gain >= _LAST_GAIN]).size:
                break
        factor, _ = system_at(np.arange(count))
        is_settled &= np.abs(factor.solve((self._vague * x)[:, None])).max(axis=(1, 2)) < _MOST_DRIFT
        variance = np.square(factor.whiten(combinations)).sum(axis=2)
        return BatchFit(is_settled, np.zeros((count, 0)), x @ combinations.T, variance, np.zeros((0, *variance.shape)))

    def _sums(self, scores: Floats, weights: Floats) -> tuple[StackedCholesky, Floats]:
        """Return the factors of H, and Xᵀ times the scores (k, p), from the rows of k responses end to end (kn,)."""
        scores, weights = (each.reshape(-1, self._design.shape[0]).T for each in (scores, weights))
        hessians = (self._products @ weights).T
        hessians[:, self._diagonal] += self._vague
        return StackedCholesky(self._analysis, hessians), (self._design.T @ scores).T


def _stacked(values: Sequence[Floats | float], rows: int) -> Floats | float:
    """Return one field of k observations as (k, n), or as a number if it is the same one in all of them."""
    if all(isinstance(value, float) and value == values[0] for value in values):
        return values[0]
    return np.array([np.broadcast_to(value, rows) for value in values])
