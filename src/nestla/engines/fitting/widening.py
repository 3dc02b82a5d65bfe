"""This module widens the posterior of the penalised coefficients, to allow for their variances being estimated.

A variance that the data cannot tell from zero is often estimated as zero, and its term then seems known exactly. So for
intervals it is raised to about one standard error above zero, where a boundary-avoiding prior would put it (Chung,
Rabe-Hesketh, Dorie, Gelman and Liu 2013). So is the noise, beside terms that can pass through every row. The terms'
variances and all smoothing parameters then get the first-order correction of Kass and Steffey (1989), which Wood, Pya
and Säfken (2016) apply to smooths.

All of this is done in the working Gaussian model and given the fixed effects. So it needs no rows, and changes neither
an estimate nor a fixed effect's standard error.
"""

from typing import NamedTuple

import numpy as np

from nestla.engines.laplace.correction import LEAST_NOISE_DF, can_interpolate, fixed_coefficients, moved, smoothing_root
from nestla.engines.laplace.newton import Mode, gaussian_mode
from nestla.model.problem import System
from nestla.numerics.arrays import Floats, Ints, Mask
from nestla.numerics.linalg.solver import Factorisation
from nestla.numerics.runtime.trace import tolerating
from nestla.parameters.scales import LogVariance

# A variance is raised until it has this many degrees of freedom. More cover a weak effect more often, and widen the
# interval of an absent one. A smooth needs more than a random term, which also has Satterthwaite's.
_LEAST_SMOOTH_DF = 1.0
_LEAST_RANDOM_DF = 0.4
# No variance is raised beyond this share of the degrees of freedom that it could have. A higher share leaves less of a
# penalty on a smooth's line, and takes more steps to reach.
_MOST_SHARE = 0.5
# Nor is one raised once its rows would outweigh its prior this many times, but for the other terms. Those then span it.
# A higher limit serves terms that the others nearly span, and takes more steps.
_MOST_WEIGHT = 100.0
# The search stops when no log variance moves by more than this. A smaller limit costs more factorisations.
_TOLERANCE = 0.01
_MOST_STEPS = 25  # a variance that is still rising after these is one that the data hardly inform
# A precision that is this many times the posterior's own holds a coefficient still.
_HOLDING = 1e14


class Widening(NamedTuple):
    """The covariance gains `raised - estimated + loadings @ loadings.T`. Both factors hold the fixed effects still."""

    theta: Floats  # (m,), with the raised variances
    loadings: Floats  # (p, q)
    raised: Factorisation | None = None
    estimated: Factorisation | None = None

    @classmethod
    def none(cls, mode: Mode) -> "Widening":
        return cls(mode.theta, np.zeros((mode.x.size, 0)))


def widening(mode: Mode) -> Widening:
    """Return what the uncertainty of the penalised terms' variances adds to the covariance at a mode."""
    with tolerating("Allowing for the variances of penalised terms"):
        return _widening(mode)
    return Widening.none(mode)


def _widening(mode: Mode) -> Widening:
    system, (is_variance, is_smoothing) = mode.problem, _variances(mode.problem)
    if not is_variance.any():
        return Widening.none(mode)
    noisier, share = _with_raised_noise(mode)
    there, is_raised = _raised(noisier, np.where(is_smoothing, _LEAST_SMOOTH_DF, _LEAST_RANDOM_DF) * is_variance)
    pushes, pull = list[Floats](), mode.prior.multiply(mode.x)
    if (chosen := np.flatnonzero(is_smoothing | is_raised)).size:
        information, mixed = _information(there)
        root = smoothing_root(information[np.ix_(chosen, chosen)])
        pushes.append(mixed[chosen].T @ root)
    if share < 1:  # The terms move back from the rows that they passed through.
        pushes.append(np.outer(pull, 1 - share))
    if not pushes:
        return Widening.none(mode)
    released = pull - there.prior.multiply(mode.x)
    for placed in system.structure.blocks:  # Each raised term also moves from where it was shrunk to.
        if is_raised[placed.parameters].any():
            pushes.append(np.zeros((mode.x.size, 1)))
            pushes[-1][placed.coefficients, 0] = released[placed.coefficients]
    raised = _given_fixed_effects(there)
    loadings = raised.solve(np.hstack(pushes))
    if there is mode:
        return Widening(mode.theta, loadings)
    return Widening(there.theta, loadings, raised, _given_fixed_effects(mode))


def _variances(system: System) -> tuple[Mask, Mask]:
    """Mark the variances of penalised terms that only the data decide, and those that are smoothing parameters."""
    is_variance, is_smoothing = np.zeros((2, len(system.parameters)), dtype=bool)
    for block, _, _, parameters in system.structure.blocks:
        for j, own in enumerate(block.parameters if block.is_testable else (), parameters.start):
            is_shape = block.precision.is_scaled_by_first and j > parameters.start  # such as a range
            is_open = own.is_free and not (own.prior or own.given_limits)
            is_variance[j] = is_open and isinstance(own.scale, LogVariance) and not is_shape
            is_smoothing[j] = is_variance[j] and not block.is_random
    return is_variance, is_smoothing


def _raised(mode: Mode, least_df: Floats) -> tuple[Mode, Mask]:
    """Return the working model's mode once every variance has its `least_df` (m,), and mark those that rose."""
    system = mode.problem
    wanted = np.minimum(least_df, _MOST_SHARE * _ranks(system))
    df = 2 * _information(mode)[0].diagonal()
    if not (is_weak := (wanted > 0) & (df < wanted)).any():
        return mode, is_weak

    def at(rises: Floats) -> Mode:
        return gaussian_mode(system, mode.point.quadratic, moved(system.parameters, mode.theta, rises))

    rises, there = np.zeros(mode.theta.size), mode
    for _ in range(_MOST_STEPS):
        # Near zero the degrees of freedom go as the square of the variance, and further up they grow more slowly.
        steps = 0.5 * np.log(wanted.clip(1e-8) / df.clip(1e-8))
        for j in np.flatnonzero(is_weak).tolist():
            steps[j] = min(steps[j], max(np.log(_MOST_WEIGHT / _weight(there, j)), 0))
        before, rises = rises, np.where(is_weak, (rises + steps).clip(0), 0)
        there = at(rises)
        df = 2 * _information(there)[0].diagonal()
        if np.abs(rises - before).max() < _TOLERANCE:
            break
    is_raised = is_weak & (df > wanted / 10)
    if not is_raised.any():
        return mode, is_raised
    return there if (is_raised == is_weak).all() else at(rises * is_raised), is_raised


def _with_raised_noise(mode: Mode) -> tuple[Mode, float]:
    """Return the mode with the noise raised, if the terms have all but taken it, and the weight that each row keeps.

    With n rows and r residual degrees of freedom, the noise variance has about r² / n of its own.
    """
    system, quadratic = mode.problem, mode.point.quadratic
    if not (can_interpolate(system) and system.parameters[0].is_free and not system.parameters[0].prior):
        return mode, 1.0
    rows, there, share = system.totals.frequency, mode, 1.0
    wanted = min(np.sqrt(LEAST_NOISE_DF * rows), _MOST_SHARE * (rows - system.structure.prior_pattern.flat.size))
    for _ in range(_MOST_STEPS):
        # Near zero r is proportional to the variance, and further up it grows more slowly.
        before, share = share, min(share * max(rows - there.edf.sum(), 1e-3) / max(wanted, 1e-3), 1.0)
        if abs(np.log(share / before)) < _TOLERANCE:
            return there, before
        weighted = quadratic._replace(gradient=share * quadratic.gradient, hessian=share * quadratic.hessian)
        there = gaussian_mode(system, weighted, mode.theta)
    return there, share


def _weight(mode: Mode, j: int) -> float:
    """Return the greatest ratio of the rows' precision to the prior's, among the coefficients that θⱼ governs."""
    pattern, every = mode.problem.pattern, np.arange(mode.x.size)
    diagonal, nothing = pattern.locate(every, every), np.zeros(pattern.length)
    prior, own = mode.prior.added_to(nothing), mode.prior.with_derivative(nothing, np.eye(mode.theta.size)[j])
    shares = -own[diagonal] / prior[diagonal].clip(1e-100) ** 2
    weight = float((mode.point.quadratic.hessian[diagonal] * shares).max())
    return weight if weight > 0 else _MOST_WEIGHT  # Raising it would then free nothing that the rows see.


def _ranks(system: System) -> Floats:
    """Return the number of coefficients that each parameter governs, or at least of those in its block."""
    ranks = np.ones(len(system.parameters))
    for block, _, _, parameters in system.structure.blocks:
        parts = block.precision.diagonal_parts
        ranks[parameters] = block.level_count if parts is None else np.count_nonzero(parts, axis=1)
    return ranks


def _information(mode: Mode) -> tuple[Floats, Floats]:
    """Return Fisher's information (m, m) about the priors' parameters, and the derivatives (m, p) of Qx in them.

    Where a term cannot give it, the average information stands in, scaled to coefficients of the expected size.
    """
    found = mode.prior.derivatives(mode.x, mode.covariance)
    average = 0.5 * (found.information - found.mixed @ mode.factor.solve(found.mixed.T))
    scale, is_known = np.nan_to_num(found.surprise, nan=1).clip(1e-30) ** -0.5, found.fisher.diagonal() > 0
    scale[is_known] = np.sqrt(found.fisher.diagonal() / average.diagonal().clip(1e-300))[is_known]
    scale[(average.diagonal() <= 0) | (found.expected < 1e-9)] = 0
    return np.where(is_known & is_known[:, None], found.fisher, average * scale * scale[:, None]), found.mixed


def fixed_diagonal(system: System) -> Ints:
    """Return where H keeps its diagonal for the fixed effects, and for the unpenalised parts of other terms too."""
    fixed = np.union1d(fixed_coefficients(system), system.structure.prior_pattern.flat)
    return system.pattern.locate(fixed, fixed)


def holding(system: System, precision: Floats) -> Factorisation:
    """Return the factor of a precision, with the coefficients of the `fixed_diagonal` held still."""
    held = precision.copy()
    held[fixed_diagonal(system)] *= _HOLDING
    return system.solver.factorise(held)


def _given_fixed_effects(mode: Mode) -> Factorisation:
    return holding(mode.problem, mode.prior.added_to(mode.point.quadratic.hessian))
