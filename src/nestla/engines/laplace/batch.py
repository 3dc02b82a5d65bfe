"""REML for a batch of Gaussian responses that share a design with random effects by group.

The responses are independent problems with one XᵀWX and one symbolic factor. Every array has the batch as its first
axis, and the search takes the steps of a single fit for all of them at once. `derivatives.py` has the notation.
"""

from functools import cached_property
from typing import NamedTuple

import numpy as np

from nestla.engines.laplace.correction import can_interpolate, errors_of_each, has_noisy_gradient
from nestla.engines.laplace.derivatives import blended
from nestla.engines.laplace.descent import TOLERANCE
from nestla.engines.laplace.search import with_floor_on_noise
from nestla.engines.laplace.space import Space
from nestla.engines.laplace.trust_region import minimise_each
from nestla.engines.likelihoods.least_squares import MOST_CANCELLATION, pilot_quadratic
from nestla.model.estimator import Estimator
from nestla.model.layout import Placed
from nestla.model.problem import Problem
from nestla.numerics.arrays import Floats, Ints, Mask
from nestla.numerics.linalg.stacked import StackAnalysis, StackedCholesky
from nestla.terms.base import Block
from nestla.terms.precisions.base import group_information, whitenings

# A model whose factor costs more than this is fitted a response at a time, since Python's share is then small.
_MOST_FLOPS = 1e7
# A batch holds about this many numbers in its largest array. More need fewer Python calls, and leave the cache.
BATCH_NUMBERS = 2**18


class BatchFit(NamedTuple):
    """The fits of k responses, for q combinations of the coefficients. Those that are not settled mean nothing."""

    is_settled: Mask  # (k,)
    theta: Floats  # (k, m)
    value: Floats  # (k, q)
    variance: Floats  # (k, q)
    variance_derivatives: Floats  # (m, k, q), along each independent direction of error in θ


def is_plain(problem: Problem) -> bool:
    """Return whether a problem is small and has the default estimator, with no priors or constraints."""
    description, solver = problem.structure.description, problem.solver
    is_default = description.estimator == Estimator() and not (description.priors or description.is_integrated)
    return is_default and solver.flops < _MOST_FLOPS and not solver.constraint_count


def is_flat(block: Block) -> bool:
    """Return whether a block holds only unbounded fixed effects that have the vague prior."""
    return block.role == "fixed" and block.flat.size == block.size and not (block.is_absorbed or block.bounds)


class Batches:
    """What all batches of responses share: the sums over the rows of a problem, and the analysis of their pattern."""

    def __init__(self, problem: Problem) -> None:
        self.problem, prior = problem, problem.prior
        self._design = problem.raw_design(0).T.tocsr()
        self._weights = np.hstack(problem.each(lambda chunk: problem.response.pilot(chunk.observations).weights[0]))
        products = pilot_quadratic(problem, np.zeros(problem.pattern.size)).hessian
        self.analysis = analysis = StackAnalysis(problem.pattern, products, prior.positions)
        self.products = analysis.stored(products)
        self.flat_entries = analysis.locate(prior.layout.flat, prior.layout.flat)
        self.terms = [_Term.of(placed, problem, analysis) for placed in problem.structure.in_role("random")]

    @classmethod
    def of(cls, problem: Problem) -> "Batches | None":
        """Return None unless the problem is least squares under plain REML, with no priors and no call for restarts."""
        starts = np.array([[parameter.start for parameter in problem.parameters]])
        is_suited = is_plain(problem) and problem.response.is_least_squares
        for block, _, _, own in problem.structure.blocks if is_suited else ():
            is_suited &= is_flat(block) or block.group_covariances(starts[:, own]) is not None
        is_suited &= all(p.is_free and not (p.prior or p.given_limits) for p in problem.parameters)
        is_suited &= all(p.undersmoothed is None for p in problem.parameters)
        return cls(problem) if is_suited and not can_interpolate(problem) else None

    def size(self, combinations: int) -> int:
        """Return how many responses to fit at once."""
        columns = max(combinations, len(self.problem.parameters))
        return max(BATCH_NUMBERS // max(self.analysis.length, columns * self.problem.pattern.size), 1)

    def fit(self, responses: Floats, combinations: Floats) -> BatchFit:
        """Fit responses (k, n) with the spread of the problem's own, less its offset, and combine their x by (q, p)."""
        weighted, problem = responses * self._weights, self.problem
        scores, squares = np.ascontiguousarray((self._design @ weighted.T).T), np.vecdot(weighted, responses)

        def evaluate(chosen: Ints, theta: Floats) -> tuple[Floats, Floats, Floats]:
            found = _Modes(self, scores[chosen], squares[chosen], theta)
            return found.value, found.gradient, found.curvature

        space = Space(with_floor_on_noise(problem.parameters, problem.parameters[0].start))
        is_settled, theta, at_boundary = minimise_each(evaluate, space, len(responses), TOLERANCE)
        found = _Modes(self, scores, squares, theta)
        is_settled &= ~at_boundary[:, 0] & (0.5 * squares * np.exp(-theta[:, 0]) < MOST_CANCELLATION)
        is_settled &= ~has_noisy_gradient(problem.parameters, at_boundary)
        errors = errors_of_each(
            problem,
            theta,
            ~at_boundary & is_settled[:, None],
            found.gradient,
            found.curvature,
            lambda there: _Modes(self, scores, squares, there).gradient,
        )
        variance, changes = found.variances(combinations)
        derivatives = (errors.mT @ changes).swapaxes(0, 1)
        is_settled &= np.isfinite(found.value + derivatives.sum(axis=(0, 2)))
        return BatchFit(is_settled, theta, found.x @ combinations.T, variance, derivatives)


class _Term(NamedTuple):
    """A random term, with w effects in each group."""

    placed: Placed
    entries: Ints  # (groups, w, w): where the factor stores each group's block
    has_fisher: bool  # whether a single fit has Fisher's information for it

    @classmethod
    def of(cls, placed: Placed, problem: Problem, analysis: StackAnalysis) -> "_Term":
        block, _, coefficients, _ = placed
        own = np.arange(coefficients.start, coefficients.stop).reshape(-1, block.group_size)
        has_fisher = block.precision.diagonal_parts is None or coefficients.start >= problem.pattern.sparse_size
        return cls(placed, analysis.locate(own[:, :, None], own[:, None]), has_fisher)


class _Prior:
    """One term's prior at each of k θ. A group has the precision WᵀW, whose derivatives are -WᵀDⱼW."""

    def __init__(self, term: _Term, theta: Floats) -> None:
        self.term, (block, _, self.coefficients, self.parameters) = term, term.placed
        covariance, derivatives = block.group_covariances(theta[:, self.parameters])  # type: ignore[misc]
        self.whitening = whitenings(covariance)  # W, (k, w, w)
        self.derivatives = self.whitening[:, None] @ derivatives @ self.whitening.mT[:, None]  # D, (k, m, w, w)
        self.log_det = 2 * len(term.entries) * np.log(self.whitening.diagonal(0, 1, 2)).sum(axis=1)

    def whitened(self, x: Floats) -> Floats:
        """Return each group's whitened effects (k, groups, w), from all coefficients (k, p)."""
        return x[:, self.coefficients].reshape(len(x), *self.term.entries.shape[:2]) @ self.whitening.mT

    def traces(self, matrices: Floats) -> Floats:
        """Return tr(DⱼM), with shape (k, m), for symmetric matrices (k, w, w)."""
        return np.asarray(np.einsum("kjab,kab->kj", self.derivatives, matrices))


class _Modes:
    """The posteriors of k responses, each at its own θ, with minus the log marginal likelihood and its derivatives."""

    def __init__(self, batches: Batches, scores: Floats, squares: Floats, theta: Floats) -> None:
        """Take XᵀWy (k, p), yᵀWy (k,) and θ (k, m)."""
        self._batches, problem, precision = batches, batches.problem, np.exp(-theta[:, :1])
        self._priors, vague = [_Prior(term, theta) for term in batches.terms], problem.prior.vague
        hessian = precision * batches.products
        hessian[:, batches.flat_entries] += vague
        for prior in self._priors:
            hessian[:, prior.term.entries] += (prior.whitening.mT @ prior.whitening)[:, None]
        self._factor = StackedCholesky(batches.analysis, hessian)
        self.x = self._factor.solve((precision * scores)[:, None])[:, 0]
        count, penalised = problem.totals.frequency, precision[:, 0] * (squares - np.vecdot(self.x, scores))
        log_det = self._factor.log_det - sum(prior.log_det for prior in self._priors)
        self.value = 0.5 * (penalised + count * theta[:, 0] + log_det)  # up to a constant

        covariance, (self._observed, self._expected) = self._factor.inverse(), np.empty((2, *theta.shape))
        penalty = np.square(self.x[:, problem.prior.layout.flat]) @ vague
        shrunk = covariance[:, batches.flat_entries] @ vague
        self._effects = [prior.whitened(self.x) for prior in self._priors]
        self._spreads = [covariance.take(prior.term.entries, axis=1) for prior in self._priors]
        for prior, effects, spreads in zip(self._priors, self._effects, self._spreads, strict=True):
            seen, left = effects.mT @ effects, prior.whitening @ np.einsum("kgab->kab", spreads) @ prior.whitening.mT
            self._observed[:, prior.parameters] = 0.5 * prior.traces(seen)
            self._expected[:, prior.parameters] = 0.5 * prior.traces(spreads.shape[1] * np.eye(seen.shape[1]) - left)
            penalty, shrunk = penalty + np.einsum("kaa->k", seen), shrunk + np.einsum("kaa->k", left)
        self._observed[:, 0] = 0.5 * (penalised - penalty)
        self._expected[:, 0] = 0.5 * (count - self.x.shape[1] + shrunk)
        self.gradient = self._expected - self._observed

    @cached_property
    def curvature(self) -> Floats:
        """Return the curvature (k, m, m) that `objective_derivatives` gives for each."""
        (count, m), prior = self.gradient.shape, self._batches.problem.prior
        mixed, (information, fisher) = np.zeros((count, m, self.x.shape[1])), np.zeros((2, count, m, m))
        mixed[:, 0, prior.layout.flat] = prior.vague * self.x[:, prior.layout.flat]
        information[:, 0, 0] = 2 * self._observed[:, 0]
        for own, effects, spreads in zip(self._priors, self._effects, self._spreads, strict=True):
            among, moves = (slice(None), own.parameters, own.parameters), effects[:, None] @ own.derivatives
            mixed[:, 0, own.coefficients] = (effects @ own.whitening).reshape(count, -1)
            flat = moves.reshape(*moves.shape[:2], -1)
            pushes = moves.reshape(count, -1, moves.shape[-1]) @ -own.whitening
            mixed[:, own.parameters, own.coefficients], information[among] = pushes.reshape(flat.shape), flat @ flat.mT
            if own.term.has_fisher:
                fisher[among] = group_information(own.whitening, own.derivatives, spreads)
        whitened = self._factor.whiten(mixed)
        average = 0.5 * (information - whitened @ whitened.mT)
        return blended(average, fisher, self._observed / self._expected, self.gradient)

    def variances(self, combinations: Floats) -> tuple[Floats, Floats]:
        """Return the variances (k, q) of combinations (q, p) of x, and their derivatives in θ, (k, m, q)."""
        prior, (count, m) = self._batches.problem.prior, self.gradient.shape
        solved = self._factor.solve(combinations)
        variance, changes = np.vecdot(solved, combinations), np.empty((count, m, len(combinations)))
        # The noise and all the priors scale the variance together, so the noise has what the priors leave.
        changes[:, 0] = variance - np.square(solved[..., prior.layout.flat]) @ prior.vague
        for own in self._priors:
            for q in range(len(combinations)):
                effects = own.whitened(solved[:, q])
                changes[:, own.parameters, q] = own.traces(seen := effects.mT @ effects)
                changes[:, 0, q] -= np.einsum("kaa->k", seen)
        return variance, changes
