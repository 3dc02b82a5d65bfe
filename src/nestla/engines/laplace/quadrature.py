"""Adaptive Gauss-Hermite quadrature over each group's random effects, given all other coefficients.

Laplace's approximation takes a group's posterior to be normal, which it is not if the group holds a few binary rows or
low counts. Quadrature (Pinheiro and Bates 1995) corrects the log marginal likelihood by

    c = Σ_groups log E exp(ρ(δ)),        δ ~ N(0, h⁻¹),

where h is the group's diagonal block of H, and ρ is what the quadratic approximation leaves of its rows' log density
when its effects change by δ. With one grouping the result is the exact likelihood. With several, their c are added.
Each level of a series or a map counts as a group, which corrects the part of the error that its neighbours leave. That
needs a log-concave density, since otherwise the part that is left can be rewarded without limit.
"""

from functools import reduce
from typing import NamedTuple

import numpy as np

from nestla.engines.laplace.newton import Mode, not_converged
from nestla.engines.likelihoods.choice import groups_of
from nestla.engines.likelihoods.groups import GroupPosterior, Groups
from nestla.model.layout import Placed
from nestla.model.problem import Problem
from nestla.numerics.arrays import Floats, Mask
from nestla.numerics.calculus.quadrature import product_rule
from nestla.numerics.design.nodes import weigh

# For each posterior sd of a group's effect on the link scale, the nodes along an axis that integrate it. Every node
# costs a pass over the rows. Each count is odd, so that the middle node is the mode.
_NODES_BY_SD = {0.55: 5, 0.85: 7, 1.15: 9, 1.3: 11, 1.5: 13, 2.2: 19, np.inf: 31}
# A group with several effects gets fewer nodes along each axis, so that it has no more than this in all.
_MOST_NODES = 250
# c is at most about an eighth of Σ edf · variance over the groups. Below this sum, it is not worth its passes.
_NEGLIGIBLE_SKEW = 0.8
# c changes the information about a variance by up to a quarter of the groups' typical posterior variance. Below this
# variance, standard errors do without it.
_NEARLY_NORMAL = 0.1


class GroupIntegrals(NamedTuple):
    """The correction c, and what its derivatives need. Expectations are over each group's exact posterior."""

    value: float
    mean: Floats  # E δ, (p,)
    second_moment: Floats  # E δδᵀ, on the pattern
    laplace_variance: Floats  # h⁻¹, on the pattern
    gradient_change: Floats  # how far the likelihood's expected gradient in x exceeds that at the mode, (p,)
    auxiliary_change: Floats  # the same for its gradient in each auxiliary parameter


class GroupQuadrature:
    """The quadrature over the groups of one term."""

    def __init__(self, problem: Problem, index: int, rows: Groups, mode: Mode) -> None:
        """Prepare to integrate over the groups of the problem's block number `index`."""
        self._problem, self._rows, self._count = problem, rows, 0
        self.placed: Placed = problem.structure.blocks[index]
        places = np.arange(mode.x.size)[self.placed.coefficients].reshape(-1, self.placed.block.group_size or 1)
        # The pattern need not hold the block of a group with no rows.
        has_rows = np.array(mode.point.quadratic.hessian[problem.pattern.locate(places, places)].any(axis=1))
        has_rows[self.placed.block.flat] = False
        self._groups, self._seen, self._places = len(places), np.flatnonzero(has_rows), places[has_rows]
        self._entries = problem.pattern.locate_both(
            *np.broadcast_arrays(self._places[..., None], self._places[:, None])
        )

    @classmethod
    def where_needed(cls, problem: Problem, mode: Mode, is_integrated: Mask) -> list["GroupQuadrature"]:
        """Return the quadrature of each integrated term whose groups are too far from normal at this mode."""
        terms = cls._of_each_term(problem, mode, is_integrated)
        return [term for term in terms if np.dot(*term._spread(mode, *term._blocks(mode))) > _NEGLIGIBLE_SKEW]

    @classmethod
    def are_nearly_normal(cls, problem: Problem, mode: Mode, is_integrated: Mask) -> bool:
        """Return whether every integrated coefficient is in a term whose groups each have ample information."""
        is_open = is_integrated.copy()
        for term in cls._of_each_term(problem, mode, is_integrated):
            spread, edf = term._spread(mode, *term._blocks(mode))
            is_open[term.placed.coefficients] = spread @ edf > _NEARLY_NORMAL * edf.sum()
        return not is_open.any()

    @classmethod
    def _of_each_term(cls, problem: Problem, mode: Mode, is_integrated: Mask) -> list["GroupQuadrature"]:
        return [
            cls(problem, index, rows, mode)
            for index, (block, _, coefficients, _) in enumerate(problem.structure.blocks)
            if (block.is_indicator and problem.response.family.is_concave) or 1 < 3**block.group_size <= _MOST_NODES
            if is_integrated[coefficients].all() and (rows := groups_of(problem, index))
        ]

    def integrate(self, mode: Mode) -> GroupIntegrals:
        """Integrate around the mode's point, in two passes over the rows."""
        problem, theta, quadratic = self._problem, mode.theta, mode.point.quadratic
        curvature, variance = self._blocks(mode)
        nodes, log_weights = self._rule(self._spread(mode, curvature, variance)[0], variance.shape[1])
        try:
            root = np.moveaxis(_root(variance), 0, -1)  # δ = root @ z, with the groups last
        except np.linalg.LinAlgError:
            raise not_converged(problem, f"a group of '{self.placed.block.name}' is not at a mode") from None
        # The quadratic approximation and the moments of δ are each linear in z and zzᵀ.
        width, middle, squares = len(root), len(nodes) // 2, (nodes[:, None] * nodes[..., None]).reshape(len(nodes), -1)
        rows = self._rows.at_nodes(quadratic.x, theta, nodes @ self._for_all_groups(root))
        slopes = np.einsum("ijg,gi->jg", root, quadratic.gradient[self._places])
        bends = np.einsum("ijg,gik,klg->jlg", root, curvature, root).reshape(width**2, -1)
        features = np.column_stack([np.ones(len(nodes)), log_weights, nodes, squares])
        weights = rows.values if self._seen.size == self._groups else rows.values.take(self._seen, axis=1)
        coefficients = np.vstack([-weights[middle], np.ones(self._seen.size), -slopes, 0.5 * bends])
        weigh(weights, features, coefficients, np.empty(self._seen.size), log_integrals := np.empty(self._seen.size))
        first, second = nodes.T @ weights, (squares.T @ weights).reshape(root.shape)
        mean, (second_moment, laplace_variance) = np.zeros(quadratic.x.size), np.zeros((2, problem.pattern.length))
        mean[self._places] = np.einsum("ijg,jg->gi", root, first)
        second_moment[self._entries] = np.einsum("ijg,jlg,klg->gik", root, second, root)
        laplace_variance[self._entries] = variance
        weights[middle] -= 1  # which leaves their excess over all the weight on the mode
        in_x, in_theta = rows.gradient_changes(GroupPosterior(self._for_all_groups(weights), mean, second_moment))
        return GroupIntegrals(float(log_integrals.sum()), mean, second_moment, laplace_variance, in_x, in_theta)

    def matched(self, mode: Mode, integrals: GroupIntegrals, hessian: Floats) -> Floats:
        """Return an averaged XᵀWX, changed so that each group has its exact posterior variance V, given the rest.

        A skewed posterior has more variance than its mean curvature A + Q shows. A group's entries with the other
        coefficients are scaled too, so that it leaves them the exact information about a shift of its effects, Q - QVQ.
        """
        entries, mean, pattern = self._entries[0], integrals.mean[self._places], self._problem.pattern
        variance = integrals.second_moment[entries] - mean[:, :, None] * mean[:, None]
        prior = mode.prior.added_to(np.zeros(pattern.length))[entries]
        av, qv = hessian[entries] @ variance, prior @ variance
        taken, whole = _trace(av - qv + qv @ qv), _trace(av @ av)
        scale = np.ones(pattern.size)
        scale[self._places] = np.sqrt(np.nan_to_num(np.minimum(taken, _trace(av)) / whole, nan=1).clip(0))[:, None]
        matched = pattern.scaled(hessian, scale)
        try:
            matched[self._entries] = _inverse(variance) - prior
        except np.linalg.LinAlgError:
            raise not_converged(self._problem, f"a group of '{self.placed.block.name}' is far from normal") from None
        return matched

    def _blocks(self, mode: Mode) -> tuple[Floats, Floats]:
        """Return each group's block of XᵀWX, and the inverse of its block of H. Both are (groups, d, d)."""
        hessian, entries = mode.point.quadratic.hessian, self._entries[0]
        return hessian[entries], _inverse(mode.prior.added_to(hessian)[entries])

    def _spread(self, mode: Mode, curvature: Floats, variance: Floats) -> tuple[Floats, Floats]:
        """Return each group's `Groups.spread` and its degrees of freedom."""
        edf = np.abs(np.einsum("gij,gij->g", curvature, variance))
        return self._rows.spread(mode.theta, variance, edf), edf

    def _rule(self, spread: Floats, width: int) -> tuple[Floats, Floats]:
        """Return the nodes (nodes, d) and their log weights. Their number never falls, so that a search can settle."""
        typical_sd = np.sqrt(np.quantile(spread, 0.75))
        wanted = next(count for sd, count in _NODES_BY_SD.items() if not typical_sd > sd)
        affordable = int(_MOST_NODES ** (1 / width) - 1) // 2 * 2 + 1
        self._count = max(self._count, min(wanted, affordable))
        return product_rule(self._count, width)

    def _for_all_groups(self, values: Floats) -> Floats:
        """Give an array whose last axis is the groups with rows a zero for each other group."""
        if self._seen.size == self._groups:
            return values
        padded = np.zeros((*values.shape[:-1], self._groups))
        padded[..., self._seen] = values
        return padded


def summed(integrals: list[GroupIntegrals]) -> GroupIntegrals:
    """Return the total of several terms' corrections."""
    return GroupIntegrals._make(reduce(np.add, parts) for parts in zip(*integrals, strict=True))


def _trace(matrices: Floats) -> Floats:
    return np.einsum("gii->g", matrices)


# LAPACK is slow to be called on many single numbers.
def _root(matrices: Floats) -> Floats:
    return np.sqrt(matrices) if matrices.shape[1] == 1 else np.linalg.cholesky(matrices)


def _inverse(matrices: Floats) -> Floats:
    return 1 / matrices if matrices.shape[1] == 1 else np.linalg.inv(matrices)
