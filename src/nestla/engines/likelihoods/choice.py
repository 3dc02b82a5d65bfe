"""The likelihood that suits a problem."""

from nestla.engines.likelihoods.base import Likelihood
from nestla.engines.likelihoods.groups import Groups, RowGroups
from nestla.engines.likelihoods.least_squares import LeastSquares
from nestla.engines.likelihoods.passes import PassLikelihood
from nestla.engines.likelihoods.rows import RowLikelihood
from nestla.model.problem import Problem


def likelihood_of(problem: Problem) -> Likelihood:
    """Return the quickest form of a problem's likelihood."""
    return LeastSquares(problem) if problem.response.is_least_squares else pass_likelihood_of(problem)


def pass_likelihood_of(problem: Problem) -> PassLikelihood:
    """Return the form that passes over the rows, which also gives their scores and serves the sampler."""
    return RowLikelihood(problem)


def groups_of(problem: Problem, index: int) -> Groups | None:
    """Return the likelihood by the groups of block number `index`, or None if the groups depend on each other."""
    return RowGroups(problem, index) if problem.response.family.has_independent_rows else None
