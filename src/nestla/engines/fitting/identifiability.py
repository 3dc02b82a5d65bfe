"""Find the variances that a design cannot determine, whatever the response.

Let V be the covariance of the (working) response, Vⱼ its derivative in θⱼ, and P the matrix of REML, which is V⁻¹ with
the fixed effects projected out. The hyperparameters are identified if the matrices PVⱼP are linearly independent. For a
random response y, the average information yᵀPVⱼPVₖPy (Gilmour, Thompson and Cullis 1995) is singular just when they are
not. It is taken at a typical θ, since at an estimate on the boundary, or at a remote start, rounding hides it.
"""

import math
from collections.abc import Iterator
from copy import copy
from typing import Any, NamedTuple

import numpy as np

from nestla.engines.laplace.derivatives import objective_derivatives
from nestla.engines.laplace.newton import Mode, Newton
from nestla.engines.likelihoods.choice import pass_likelihood_of
from nestla.engines.likelihoods.least_squares import pilot_quadratic
from nestla.errors import listing
from nestla.model.problem import Chunk, Problem, total
from nestla.numerics.arrays import Floats, Ints, Mask
from nestla.numerics.linalg.cholesky import NotPositiveDefinite
from nestla.numerics.runtime.trace import record, tolerating
from nestla.parameters.scales import LogVariance

# Information below this share of a parameter's own is none. A larger share would name variances that only a few rows
# separate, and a smaller one would miss exact ties through rounding.
_NEGLIGIBLE = 1e-9
# The vague prior is multiplied by this, so that the fixed effects are projected out to well within that share.
_FLATTENING = 1e-8


class _Responses(NamedTuple):
    """The sums over the rows that describe r random responses y."""

    hessian: Floats  # XᵀWX, on the pattern
    scores: Floats  # XᵀWy, (p, r)
    squares: Floats  # yᵀWy, (r,)


def unidentified(problem: Problem, mode: Mode) -> Iterator[str]:
    """Yield warnings that name the estimated variances which the design says nothing of, or cannot tell apart.

    `mode` is a joint mode of the problem. It only lends its XᵀWX.
    """
    blocks = [placed for placed in problem.structure.blocks if placed.block.is_random]
    is_free = np.array([p.is_free and not p.prior for p in problem.parameters], dtype=bool)
    is_open = np.zeros_like(is_free)
    for placed in blocks:
        is_open[placed.parameters] = is_free[placed.parameters]
    if not is_open.any():
        return
    noise = _noise_to_separate(problem, is_free)
    try:
        information, ceilings = _information(problem, _responses(problem, mode, is_open, bool(noise)))
    except NotPositiveDefinite:
        record("failure", "The check that the variances are identified failed: its matrix is singular to rounding.")
        return

    for placed in blocks:  # a parameter's own can be mere rounding
        ceilings[placed.parameters] = ceilings[placed.parameters].max(initial=0)
    names = np.array([f"'{p.name}'" for p in problem.parameters] + [noise])
    is_open, is_blank = np.append(is_open, bool(noise)), information.diagonal() <= _NEGLIGIBLE * ceilings
    for block, _, _, own in blocks:
        if is_open[own].any() and is_blank[own].all():
            yield (
                f"The data say nothing of the variance of {block.name}, because the fixed effects already account "
                "for each of its levels. Remove one or the other."
            )
        elif (lost := is_open[own] & is_blank[own]).any():
            yield (
                f"The data say nothing of {', '.join(names[own][lost])}, because the fixed effects already account for "
                f"part of {block.name}, or because no group shows it. Remove that part."
            )
    tied = _tied(information, is_open & ~is_blank)
    if tied.size:
        in_order = sorted(tied, key=lambda j: j < is_free.size)  # the noise comes first
        yield (
            f"The data cannot tell {', '.join(names[in_order])} apart, so their split is arbitrary. This happens when "
            "groups have no more rows than effects, or two terms have the same groups. Remove a term, or fix one of "
            "these."
        )
    elif problem.dependence and problem.response.is_quadratic:
        yield from _tied_with_residuals(problem, (is_open & ~is_blank)[:-1], is_free)


def _tied(information: Floats, is_chosen: Mask) -> Ints:
    """Return those of the chosen parameters that have a share in a direction with no information."""
    chosen = np.flatnonzero(is_chosen)
    scale = np.sqrt(information.diagonal()[chosen])
    values, vectors = np.linalg.eigh(information[np.ix_(chosen, chosen)] / scale / scale[:, None])
    return np.asarray(chosen[np.square(vectors[:, np.abs(values) < _NEGLIGIBLE]).sum(axis=1) > 1e3 * _NEGLIGIBLE])


def _tied_with_residuals(problem: Problem, is_open: Mask, is_free: Mask) -> Iterator[str]:
    """Yield a warning if correlated residuals can imitate a term. The observed response serves as the random one."""
    likelihood, count = pass_likelihood_of(problem), len(problem.response.parameters)
    with tolerating("The check that the correlation is identified"):
        mode = Newton(problem, likelihood, _typical_theta(problem)).approach(np.zeros(problem.pattern.size), 0.0)
        information = objective_derivatives(mode, likelihood).information
        tied = _tied(information, np.append(is_free[:count], is_open[count:]) & (information.diagonal() > 0))
        if (of_terms := [problem.parameters[j].name for j in tied if j >= count]) and tied[0] < count:
            yield (
                f"The data cannot tell {listing(of_terms)} from the residuals of "
                f"{problem.response.family.dependence_label}, so their split is arbitrary. Remove that term: the "
                "correlation already describes how subjects differ."
            )


def _typical_theta(problem: Problem) -> Floats:
    """Return variances (m,) that suit the data, whatever the user gave. Other parameters are at their starts."""
    return np.array(
        [
            p.typical if p.typical is not None and isinstance(p.scale, LogVariance) else p.start
            for p in problem.parameters
        ]
    )


def _noise_to_separate(problem: Problem, is_free: Mask) -> str:
    """Return the name of the rows' own noise if the terms might imitate it, and otherwise an empty string.

    They cannot if there are more rows than coefficients. A single yes-or-no or ordinal answer reveals no extra
    dispersion, so the noise of its latent variable counts as well, although the link fixes its variance.
    """
    response, family = problem.response, problem.response.family
    if problem.totals.frequency > problem.pattern.size:
        return ""
    if response.is_least_squares:
        return f"'{problem.parameters[0].name}'" if is_free[0] else ""
    is_binary = family.support.is_discrete and family.means == (0, 1) and not family.inputs
    return "the response's own noise" if is_binary or family.scores is not None else ""


def _responses(problem: Problem, mode: Mode, is_open: Mask, with_noise: bool) -> _Responses:
    """Draw enough random responses to span the open parameters. Only `with_noise` do they leave the span of X."""
    count, response, design = math.isqrt(2 * int(is_open.sum()) + 2), problem.response, problem.design.at(mode.x)
    if with_noise:

        def sums(chunk: Chunk) -> list[Any]:
            rows = chunk.observations
            weights = np.ones((len(design.predictor_pairs), len(chunk.rows))) * rows.frequency
            weights[[k != m for k, m in design.predictor_pairs]] = 0
            weights[0] *= rows.weight / response.moments.weight / unit**2
            scores = np.zeros((count, design.predictors, len(chunk.rows)))
            scores[:, 0] = noise = np.random.default_rng(0).standard_normal((count, len(chunk.rows)))
            replicates = total(chunk, 1 - 1 / rows.copies)
            return [
                design.cross_products(chunk.rows, weights),
                design.multiply_transposed(chunk.rows, scores * np.sqrt(weights[0])),
                np.square(noise).sum(axis=1) + replicates,
            ]

        unit = problem.structure.units[problem.structure.blocks[0].coefficients.start]
        products, scores, squares = problem.sum(sums)
        return _Responses(design.assemble(products), design.columns.from_raw(scores.T), squares)

    # Any positive weights give the same answer. Those of the fit spare a pass over the rows, if they are positive.
    if response.is_least_squares:
        hessian = mode.point.quadratic.hessian * np.exp(mode.theta[0] - _typical_theta(problem)[0])
    elif response.predictors == 1 and response.family.is_concave and response.family.link != "identity":
        hessian = mode.point.quadratic.hessian
    else:
        hessian = pilot_quadratic(problem, mode.x).hessian
    coefficients = np.random.default_rng(0).standard_normal((count, mode.x.size)) * problem.structure.units
    scores = np.array([problem.pattern.multiply(hessian, each) for each in coefficients])
    return _Responses(hessian, scores.T, np.vecdot(scores, coefficients))


def _information(problem: Problem, responses: _Responses) -> tuple[Floats, Floats]:
    """Return the average information (m + 1, m + 1) about θ and, last, about the rows' noise.

    Also return the information (m + 1,) that each would have if the coefficients and the noise were observed.
    """
    flattened = copy(problem.prior)
    flattened.vague = _FLATTENING * flattened.vague
    prior = flattened.at(_typical_theta(problem))
    factor, size = problem.solver.factorise(prior.added_to(responses.hessian)), len(problem.parameters) + 1
    complete, missing = np.zeros((2, size, size))
    for scores, x, squares in zip(responses.scores.T, factor.solve(responses.scores).T, responses.squares, strict=True):
        x = np.ascontiguousarray(x)
        derivatives, shrinkage = prior.derivatives(x, np.zeros(problem.pattern.length)), prior.multiply(x)
        complete[:-1, :-1] += derivatives.information
        complete[-1, -1] += squares - (scores + shrinkage) @ x  # the residual sum of squares
        mixed = np.vstack([derivatives.mixed, shrinkage])
        missing += mixed @ factor.solve(mixed.T)
    return complete - missing, complete.diagonal().copy()
