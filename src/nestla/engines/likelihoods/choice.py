"""The likelihood that suits a problem."""

from nestla.engines.likelihoods.base import Likelihood
from nestla.engines.likelihoods.least_squares import LeastSquares
from nestla.engines.likelihoods.rows import RowLikelihood
from nestla.model.problem import Problem


def likelihood_of(problem: Problem) -> Likelihood:
    return LeastSquares(problem) if problem.response.is_least_squares else RowLikelihood(problem)
