"""The likelihood of several responses, as a function of the effects of each group of one shared term."""

from collections.abc import Callable, Sequence
from copy import copy
from typing import NamedTuple

import numpy as np

from nestla.engines.likelihoods.base import Likelihood
from nestla.engines.likelihoods.groups import GroupPosterior, RowGroups, RowsAtNodes
from nestla.model.joint.problem import BoundSubmodel, JointProblem
from nestla.numerics.arrays import Floats, Ints


class _Reader(NamedTuple):
    """A submodel of independent rows. `effects` says which of a group's effects each of its blocks reads."""

    subproblem: BoundSubmodel
    effects: dict[int, Ints]

    def scales(self, theta: Floats, block: int) -> Floats:
        """Return the factor on each effect that a block reads."""
        start = self.subproblem.problem.structure.blocks[block].coefficients.start
        return self.subproblem.embedding.scales(theta)[start : start + self.effects[block].size]


class JointGroups:
    """Submodels of independent rows are evaluated at every node, and the others by their quadratic approximation.

    That is exact for a Gaussian one. Where rows depend on each other across groups it is Laplace's approximation.
    """

    def __init__(
        self, problem: JointProblem, index: int, sum_of: Callable[[Sequence[BoundSubmodel]], Likelihood]
    ) -> None:
        """Take the joint model's block number `index`. `sum_of` gives the likelihood of some submodels."""
        whole, self._problem = problem.structure.blocks[index], problem
        self._places = np.arange(problem.pattern.size)[whole.coefficients].reshape(-1, whole.block.group_size)
        self.readers, others = list[_Reader](), []
        for own in problem.subproblems:
            response, effects = own.problem.response, {}
            for number, (block, _, coefficients, _) in enumerate(own.problem.structure.blocks):
                if problem.structure.block_of(own.name, block).coefficients == whole.coefficients:
                    effects[number] = own.embedding.places[coefficients][: block.group_size] - self._places[0, 0]
            if effects and response.family.has_independent_rows and not response.is_quadratic:
                self.readers.append(_Reader(own, effects))
            elif effects:
                others.append(own)
        self._others = sum_of(others) if others and self.readers else None

    def spread(self, theta: Floats, variance: Floats, edf: Floats) -> Floats:
        spreads = []
        for reader in self.readers:
            for block, effects in reader.effects.items():
                scales = reader.scales(theta, block)
                own = variance[:, effects[:, None], effects] * scales * scales[:, None]
                spreads.append(RowGroups(reader.subproblem.problem, block).spread(theta, own, edf))
        return np.asarray(np.max(spreads, axis=0))

    def at_nodes(self, x: Floats, theta: Floats, steps: Floats) -> "_JointAtNodes":
        return _JointAtNodes(self._problem, self._places, self.readers, copy(self._others), x, theta, steps)


class _JointAtNodes:
    def __init__(
        self, problem: JointProblem, places: Ints, readers: list[_Reader], others: Likelihood | None,
        x: Floats, theta: Floats, steps: Floats,
    ) -> None:  # fmt: skip
        self._problem, self._readers, self._others, self._x, self._theta = problem, readers, others, x, theta
        self._steps, self._rows = steps, []
        for reader in readers:
            (_, own, embedding, _), effects = reader
            moves = {block: steps[each] * reader.scales(theta, block)[:, None, None] for block, each in effects.items()}
            at = embedding.local(x, embedding.scales(theta)), theta[embedding.parameters]
            self._rows.append(RowsAtNodes(own, *at, moves))
        self.values: Floats = np.sum([rows.values for rows in self._rows], axis=0)
        if others:
            self._quadratic = quadratic = others.quadratic_at(x, theta)
            entries = problem.pattern.locate(*np.broadcast_arrays(places[..., None], places[:, None]))
            self.values += np.einsum("ikg,gi->kg", steps, quadratic.gradient[places])
            self.values -= 0.5 * np.einsum("ikg,gij,jkg->kg", steps, quadratic.hessian[entries], steps)

    def gradient_changes(self, posterior: GroupPosterior) -> tuple[Floats, Floats]:
        in_x, in_theta = self._of_others(posterior)
        for ((_, _, embedding, _), effects), rows in zip(self._readers, self._rows, strict=True):
            gradient, of_auxiliaries = rows.gradient_changes(posterior)
            in_x += embedding.pulled_back(gradient, embedding.scales(self._theta))
            in_theta[embedding.parameters[: of_auxiliaries.size]] += of_auxiliaries
            for own in embedding.free_copies:
                rates = embedding.rates(own)
                in_theta[own.parameter] += gradient @ embedding.local(self._x, rates)
                if own.block in effects:  # The multiplier also scales the steps themselves.
                    moves = self._steps[effects[own.block]] * rates[own.coefficients.start]
                    in_theta[own.parameter] += rows.along(posterior, own.block, moves)
        return in_x, in_theta

    def _of_others(self, posterior: GroupPosterior) -> tuple[Floats, Floats]:
        """Return the changes for the quadratic approximation, whose expected derivatives need only two moments."""
        if not self._others:
            return np.zeros(self._x.size), np.zeros(len(self._problem.response.parameters))
        spread, still = (
            self._others.sensitivity(self._quadratic, self._theta, share * posterior.second_moment) for share in (1, 0)
        )
        through_mean = self._problem.pattern.multiply(self._quadratic.hessian, posterior.mean)
        return -through_mean - spread.log_det_gradient, still.expected - spread.expected - spread.mixed @ posterior.mean
