"""This module chooses a sampler for a fit, runs it, and labels and diagnoses the draws."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from nestla.arguments import check_choice, check_flag
from nestla.data.source import Source
from nestla.data.spark.reading import opened, within_reach
from nestla.data.spark_frames import is_spark
from nestla.data.table import Table
from nestla.engines.fitting.fit import Fit, approximate_draws
from nestla.engines.fitting.growth import matchings
from nestla.engines.fitting.integrated import is_tiny
from nestla.engines.fitting.integrating import integral_from, integrated, require_integrable
from nestla.engines.fitting.stages import fit_model
from nestla.engines.laplace.correction import ThetaUncertainty, uncertainty_of
from nestla.engines.laplace.newton import Mode
from nestla.engines.laplace.objective import Objective
from nestla.engines.laplace.reml import mode_again
from nestla.engines.mcmc.config import SamplingConfig
from nestla.engines.mcmc.diagnostics import rhat_and_ess
from nestla.engines.mcmc.joint_target import JointChain, Whitener
from nestla.engines.mcmc.nuts import run_alternating, run_chains, run_normal
from nestla.engines.mcmc.pareto import pareto_shape
from nestla.engines.mcmc.prior_draws import draw_coefficients, draw_thetas
from nestla.engines.mcmc.proposals import Proposals
from nestla.engines.mcmc.target import WhitenedPosterior, sampled_likelihood
from nestla.errors import ModelValidationError, UnsupportedEngineError, listing, warn
from nestla.model.problem import Problem
from nestla.model.reporting import reported
from nestla.model.streamed import problem_of
from nestla.model.usable_rows import rows_to_fit
from nestla.numerics.arrays import Floats
from nestla.numerics.runtime.memory import require_memory
from nestla.numerics.runtime.threads import blas_threads, parallel_map, running
from nestla.results.posterior.samples import PosteriorSamples
from nestla.results.posterior.streams import stream_seed

_PARETO_DRAWS = 1000  # More draws steady the estimate of Pareto k, at one pass over the rows each.
_PARETO_LIMIT = 0.7  # This is the usual threshold for a warning. A lower one would also flag usable draws.
_GRADIENT_SHARE = 0.2  # of the work of a Newton step. A larger one gives threads to smaller models' chains.
_BATCH_NUMBERS = 2**18  # Larger batches make fewer calls, but take more memory.


class SampledRows(NamedTuple):
    """The rows that a posterior is given. For a joint model, `source` is any one of its tables."""

    source: Source
    size: int
    refit: Callable[[int | None], Fit]  # integrates over the hyperparameters, on at most so many threads
    problem: Callable[[Fit], Problem]  # binds a fit's structure to the rows


def sample(
    fit: Fit,
    data: Any,
    method: str = "auto",
    hyperparameters: str | None = None,
    threads: int | None = None,
    prior_only: bool = False,
    **settings: Any,
) -> PosteriorSamples:
    """Return posterior draws given the rows of `data`, and warn if their diagnostics are poor."""
    description = fit.structure.description
    names = fit.record.column_names
    data = within_reach(data, names, (), fit.max_driver_rows)
    if method == "nuts" and is_spark(data):
        raise UnsupportedEngineError(
            f"NUTS needs thousands of passes over the rows, and this Spark frame has more than max_driver_rows="
            f'{fit.max_driver_rows:,}, so each would be a job. Use method="laplace", or collect it with toArrow().'
        )
    with running(fit.threads if threads is None else threads), opened(data, names, (), fit.max_driver_rows) as table:
        observed = rows_to_fit(description, table)
        rows = SampledRows(
            observed,
            len(observed),
            lambda threads: fit_model(description, observed, observed, threads, "gaussian"),
            lambda fit: problem_of(fit.structure, observed, fit.problem.aliasing),
        )
        return draw(fit, rows, method, hyperparameters, threads, prior_only, **settings)


def draw(
    fit: Fit,
    rows: SampledRows,
    method: str,
    hyperparameters: str | None,
    threads: int | None,
    prior_only: bool,
    **settings: Any,
) -> PosteriorSamples:
    """Return what `sample` does, for rows that have been read."""
    check_choice(method, "method", ("auto", "nuts", "laplace"))
    check_choice(hyperparameters, "hyperparameters", (None, "fixed", "integrate"))
    check_flag(prior_only, "prior_only")
    is_joint = (
        hyperparameters == "integrate" if hyperparameters else prior_only or fit.structure.description.is_integrated
    )
    is_mixed = any(placed.block.mixtures for placed in fit.structure.blocks)
    if prior_only:
        _require_proper(fit)
    is_joint &= any(parameter.is_free for parameter in fit.problem.parameters)
    is_streamed = not isinstance(rows.source, Table)
    if method == "auto":
        method = (
            "laplace" if is_streamed else "nuts" if is_joint or is_mixed else fit.structure.response.default_sampler
        )
    # BLAS would round differently on more threads, and a chain would magnify that.
    with running(fit.threads if threads is None else threads), blas_threads(1):
        if is_joint:
            require_integrable(rows.source, fit.family if fit.structure.response.is_least_squares else None)
        config = SamplingConfig.resolve(fit.label_count, rows.size, **settings, is_refactorised=prior_only or is_mixed)
        count = config.n_chains * config.n_samples
        require_memory(2 * count * fit.x.size, f"{fit.structure.factor_purpose}, drawn {count:,} times,")
        if is_joint and any(parameter.matrix for parameter in fit.problem.parameters):
            # Priors are on sds and correlations, not on a covariance matrix's entries, so refit in those terms.
            fit = rows.refit(threads)
        if prior_only:
            return _from_prior(fit, config, is_joint)
        problem = rows.problem(fit)
        mode = mode_again(problem, fit.mode, fit.record.is_joint_mode, is_start=is_joint or method == "nuts")
        estimate = Fit(mode, fit.record)
        run = replace(config, seed=stream_seed(config.seed, estimate))
        if method == "nuts" and (is_joint or is_mixed):
            with running(1 if is_tiny(problem, _GRADIENT_SHARE) else None):
                posterior = _alternately(fit, estimate, problem, run, is_joint)
        elif is_joint:
            posterior = _from_mixture(fit, estimate, problem, run)
        else:
            correction = _always_drawn(fit, problem, mode)
            target = WhitenedPosterior(sampled_likelihood(problem, correction), mode, correction)
            is_checked = not (problem.is_streamed or is_mixed)  # the target has only the normal priors
            posterior = _by_nuts(fit, target, run) if method == "nuts" else _by_laplace(fit, target, run, is_checked)
    _warn_if_poor(posterior)
    return replace(posterior, config=config, _stream_seed=run.seed)


def _always_drawn(fit: Fit, problem: Problem, mode: Mode) -> ThetaUncertainty | None:
    """Return the uncertainty of the auxiliary parameters that are drawn even when the hyperparameters are held."""
    is_drawn = np.zeros(fit.theta.size, dtype=bool)
    is_drawn[: len(problem.response.estimated)] = [slot.is_always_drawn for slot in problem.response.estimated]

    def exact(gap: float) -> tuple[Objective, Mode]:
        return (objective := Objective(problem)), objective.mode(mode.theta, mode.x, gap)

    found = uncertainty_of(is_drawn & ~fit.record.at_boundary, problem, mode, exact)
    return found if found.x.size else None


def _by_nuts(fit: Fit, target: WhitenedPosterior, config: SamplingConfig) -> PosteriorSamples:
    """Draw by NUTS (Hoffman and Gelman 2014) from the whitened posterior, or directly if that is normal."""
    target.recentre()
    z, statistics = (
        run_normal(target.size, config)
        if target.is_normal
        else run_chains(target, target.size, config, target.chains_per_call)
    )
    thetas = target.thetas(z := z.reshape(-1, target.size))
    return _diagnosed(fit, *labelled(fit, target.coefficients, z, thetas), config, statistics, thetas)


def _alternately(fit: Fit, estimate: Fit, problem: Problem, config: SamplingConfig, is_joint: bool) -> PosteriorSamples:
    """Draw the coefficients in turn with any local variances, and with the hyperparameters if the run `is_joint`."""
    # The rows may not be those that were fitted, and proposals under the wrong shrinkage would all be refused.
    for refit in matchings(problem, estimate.mode) if is_joint else ():
        problem, estimate = refit[0], Fit(refit[1].mode, fit.record)
    proposals = Proposals(integral_from(estimate, problem)) if is_joint else None
    correction = None if is_joint else _always_drawn(fit, problem, estimate.mode)
    streams = np.random.default_rng([config.seed, 3]).spawn(config.n_chains)
    whitener = Whitener(problem, estimate.mode, proposals, correction)
    chains = [JointChain(whitener, own, config.n_samples) for own in streams]
    draws, statistics = run_alternating(chains, config)
    x = draws[..., : fit.x.size].reshape(-1, fit.x.size)
    thetas = np.concatenate([chain.thetas for chain in chains]) if proposals or correction else None
    return _diagnosed(fit, *labelled(fit, np.transpose, x, thetas), config, statistics, thetas)


def _require_proper(fit: Fit) -> None:
    aliased = set(fit.aliased_names())
    if flat := [name for placed in fit.structure.blocks for name in placed.block.flat_names() if name not in aliased]:
        raise ModelValidationError(
            f"prior_only=True needs proper priors, but that of {listing(flat)} is flat. Fit the model with one for "
            "each fixed effect, as in priors={'Intercept': GaussianPrior(0, 0.1), 'slopes': GaussianPrior(0, 1)}."
        )


def _from_prior(fit: Fit, config: SamplingConfig, is_joint: bool) -> PosteriorSamples:
    """Draw independently from the prior, which is that of the hyperparameters too if the run `is_joint`."""
    count, seed = config.n_chains * config.n_samples, stream_seed(config.seed, fit) + 1
    stream = np.random.default_rng(seed)
    thetas = draw_thetas(fit.problem, stream, count) if is_joint else None
    x = draw_coefficients(fit.problem, stream, np.tile(fit.theta, (count, 1)) if thetas is None else thetas)
    return _independent(fit, np.transpose, x, thetas, method="prior", config=config, _stream_seed=seed)


def _from_mixture(fit: Fit, estimate: Fit, problem: Problem, config: SamplingConfig) -> PosteriorSamples:
    """Draw independently from the mixture that integration over the hyperparameters gives."""
    count = config.n_chains * config.n_samples
    x, thetas = approximate_draws(integrated(estimate, problem, "simplified_laplace"), count, config.seed)
    return _independent(fit, np.transpose, x.T - fit.structure.center, thetas, method="laplace", config=config)


def _independent(
    fit: Fit, coefficients: Callable[[Floats], Floats], z: Floats, thetas: Floats | None, **run: Any
) -> PosteriorSamples:
    """Return draws that no chain links, so that each counts in full. The arguments are those of `labelled`."""
    draws = labelled(fit, coefficients, z, thetas)
    return PosteriorSamples.of(fit, *draws, rhat=1.0, ess=float(len(z)), _thetas=thetas, **run)


def _diagnosed(
    fit: Fit,
    samples: Floats,
    hidden: Floats,
    config: SamplingConfig,
    statistics: NDArray[Any],
    thetas: Floats | None = None,
) -> PosteriorSamples:
    """Return NUTS draws with their largest R-hat and smallest effective sample size.

    `samples` and `hidden` come from `labelled`. `statistics` is (chains, draws in each), and `thetas` is (draws, m).
    """
    parts = [samples] if thetas is None else [samples, thetas[:, np.ptp(thetas, axis=0) > 0]]
    rhat, ess = np.hstack([rhat_and_ess(part.reshape(*statistics.shape, -1)) for part in parts])
    return PosteriorSamples.of(
        fit,
        samples,
        hidden,
        method="nuts",
        config=config,
        rhat=float(np.fmax.reduce(rhat)),
        ess=float(np.fmin.reduce(ess)),
        _thetas=thetas,
        n_divergent=int(statistics["diverging"].sum()),
        _statistics={name: statistics[name].copy() for name in statistics.dtype.names or ()},
    )


def _by_laplace(fit: Fit, target: WhitenedPosterior, config: SamplingConfig, is_checked: bool) -> PosteriorSamples:
    """Draw from the Laplace approximation. `is_checked` adds Pareto k, which evaluates the likelihood many times."""
    z = np.random.default_rng(config.seed).standard_normal((config.n_chains * config.n_samples, target.size))
    pareto_k = _pareto_k(target, z[:_PARETO_DRAWS]) if is_checked else None
    return _independent(
        fit, target.coefficients, z, target.thetas(z), method="laplace", config=config, pareto_k=pareto_k
    )


def _pareto_k(target: WhitenedPosterior, z: Floats) -> float:
    """Return the Pareto shape of the importance ratios (Vehtari et al. 2024) of whitened draws `z` (draws, size)."""
    step = target.chains_per_call
    ratios = parallel_map(
        lambda rows: target(rows)[0] + 0.5 * np.vecdot(rows, rows), np.split(z, range(step, len(z), step))
    )
    return pareto_shape(np.concatenate(ratios)) if len(z) >= 25 else float("nan")


def labelled(
    fit: Fit, coefficients: Callable[[Floats], Floats], z: Floats, thetas: Floats | None
) -> tuple[Floats, Floats]:
    """Return the draws of the reported values (draws, labels), and of the hidden coefficients (draws, hidden).

    `coefficients` maps `z` (draws, size) to x (p, draws), and `thetas` is (draws, m). A hidden coefficient is one that
    no label reports directly, but that prediction needs.
    """
    blocks, hidden = fit.structure.blocks, fit.structure.hidden
    samples, hidden_draws = np.empty((len(z), fit.label_count)), np.empty((len(z), hidden.size))

    def fill(rows: slice) -> None:
        x = coefficients(z[rows]) + fit.structure.center[:, None]
        x[fit.problem.aliasing.coefficients] = 0
        values = reported(fit.structure, x, fit.theta if thetas is None else thetas[rows].T)
        samples[rows] = np.concatenate([placed.block.labelled(values[placed.coefficients]) for placed in blocks]).T
        hidden_draws[rows] = x[hidden].T

    step = max(1, _BATCH_NUMBERS // fit.x.size)
    parallel_map(fill, [slice(start, start + step) for start in range(0, len(z), step)])
    return samples, hidden_draws


def _warn_if_poor(posterior: PosteriorSamples) -> None:
    if posterior.pareto_k is not None and posterior.pareto_k > _PARETO_LIMIT:
        warn(
            f"The posterior is far from its Laplace approximation (Pareto k is {posterior.pareto_k:.2f}, above "
            f'{_PARETO_LIMIT}), so these draws may mislead. Use method="nuts" for exact ones.'
        )
    if not posterior.converged:
        warn(
            f"The chains may not have converged: R-hat is {posterior.rhat:.3f}, and {posterior.n_divergent:,} of "
            f"{posterior.n_draws:,} draws diverged. Try more warmup and samples, or target_accept=0.95."
        )
