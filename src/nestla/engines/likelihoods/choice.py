"""The likelihood that suits a problem."""

from collections.abc import Sequence
from functools import partial

from nestla.engines.likelihoods.base import Likelihood
from nestla.engines.likelihoods.correlated import CorrelatedLikelihood
from nestla.engines.likelihoods.correlated_squares import CorrelatedSquares
from nestla.engines.likelihoods.groups import Groups, RowGroups
from nestla.engines.likelihoods.joint import JointLikelihood
from nestla.engines.likelihoods.joint_groups import JointGroups
from nestla.engines.likelihoods.least_squares import LeastSquares
from nestla.engines.likelihoods.partial import PartialLikelihood
from nestla.engines.likelihoods.passes import PassLikelihood
from nestla.engines.likelihoods.rows import RowLikelihood
from nestla.families.curves import FollowUp
from nestla.model.joint.problem import BoundSubmodel, JointProblem
from nestla.model.problem import Problem
from nestla.terms.residuals.base import CorrelatedRows


def likelihood_of(problem: Problem) -> Likelihood:
    """Return the quickest form of a problem's likelihood."""
    if CorrelatedSquares.suits(problem):
        return CorrelatedSquares(problem)
    return LeastSquares(problem) if problem.response.is_least_squares else pass_likelihood_of(problem)


def pass_likelihood_of(problem: Problem) -> PassLikelihood:
    """Return the form that passes over the rows, which also gives their scores and serves the sampler."""
    if isinstance(problem, JointProblem):
        return _sum_over(problem, problem.subproblems)
    if isinstance(problem.dependence, CorrelatedRows):
        return CorrelatedLikelihood(problem)
    return PartialLikelihood(problem) if isinstance(problem.dependence, FollowUp) else RowLikelihood(problem)


def groups_of(problem: Problem, index: int) -> Groups | None:
    """Return the likelihood by the groups of block number `index`, or None if the groups depend on each other."""
    if isinstance(problem, JointProblem):
        if not problem.structure.blocks[index].block.group_size:
            return None
        groups = JointGroups(problem, index, partial(_sum_over, problem))
        return groups if groups.readers else None
    return RowGroups(problem, index) if problem.response.family.has_independent_rows else None


def _sum_over(problem: JointProblem, subproblems: Sequence[BoundSubmodel]) -> JointLikelihood:
    return JointLikelihood(problem, subproblems, likelihood_of, pass_likelihood_of)
