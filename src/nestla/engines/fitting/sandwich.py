"""This module computes the middle of the sandwich covariance (White 1982; Binder 1983), for sampling weights."""

from typing import NamedTuple

import numpy as np

from nestla.engines.laplace.newton import Mode
from nestla.model.problem import Chunk, Problem
from nestla.numerics.arrays import Floats

# A row's squared score is divided by one less its leverage, up to this. A higher limit undoes more of the shrinkage of
# a row that nearly fits itself, and magnifies its rounding.
_MOST_LEVERAGE = 0.9


class Sandwich(NamedTuple):
    """The covariance of the scores less the information that the model claims, in x and in a auxiliary parameters.

    With E for that excess and Σ for the model's covariance, the sandwich covariance is Σ + ΣEΣ.
    """

    coefficients: Floats  # (entries,), on the pattern
    mixed: Floats  # (p, a)
    auxiliaries: Floats  # (a, a)


def sandwich(problem: Problem, mode: Mode) -> Sandwich:
    """Return the excess for rows that were sampled independently, with the HC2 of MacKinnon and White (1985)."""
    problem.response.family.require_independent_rows("A sandwich for sampling weights")
    response, design = problem.response, problem.design.at(mode.x)
    raw, spread = problem.design.columns.to_raw(mode.x), design.spread(mode.covariance)
    count, varying = len(response.parameters), response.free

    def sums(chunk: Chunk) -> tuple[Floats, Floats, Floats]:
        rows, forms = chunk.observations, design.quadratic_forms(chunk.rows, spread)
        density = response.log_density(rows, problem.predictors(chunk, raw), mode.theta, 2, varying)
        own = -sum(density[pair] * form for pair, form in zip(design.predictor_pairs, forms, strict=True))
        weight = rows.sampling_weight / (1 - np.clip(rows.sampling_weight * own, 0, _MOST_LEVERAGE))

        def excess(k: int, m: int) -> Floats:
            return np.asarray(rows.frequency * (weight * density[k] * density[m] + density[min(k, m), max(k, m)]))

        mixed = np.reshape(
            [[excess(~j, k) for k in range(design.predictors)] for j in range(count)],
            (count, design.predictors, len(chunk.rows)),
        )
        return (
            design.cross_products(chunk.rows, np.array([excess(*pair) for pair in design.predictor_pairs])),
            design.multiply_transposed(chunk.rows, mixed),
            np.reshape([excess(~j, ~k).sum() for j in range(count) for k in range(count)], (count, count)),
        )

    products, mixed, auxiliaries = problem.sum(sums)
    return Sandwich(design.assemble(products), design.columns.from_raw(mixed.T), auxiliaries)
