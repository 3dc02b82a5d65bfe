"""From a fit and a table to draws of its coefficients."""

from typing import Any

import numpy as np

from nestla.arrays import Floats
from nestla.data.table import Table
from nestla.errors import ModelValidationError, warn
from nestla.laplace.likelihood import likelihood_of
from nestla.laplace.mode import Newton
from nestla.mcmc.config import SamplingConfig
from nestla.mcmc.diagnostics import rhat_and_ess
from nestla.mcmc.nuts import run_chains
from nestla.mcmc.pareto import pareto_shape
from nestla.mcmc.target import WhitenedPosterior
from nestla.model.problem import Problem
from nestla.model.rows import usable_rows
from nestla.posterior.samples import PosteriorSamples
from nestla.results.fit import Fit
from nestla.runtime.memory import require_memory
from nestla.runtime.threads import blas_threads, parallel_map, running
from nestla.syntax.expressions import names_in

_PARETO_DRAWS, _PARETO_LIMIT = 1000, 0.7
_BATCH_NUMBERS = 2**18


def sample(fit: Fit, data: Any, method: str, threads: int | None, **settings: Any) -> PosteriorSamples:
    if method not in ("auto", "nuts", "laplace"):
        raise ModelValidationError(f"method must be 'auto', 'nuts' or 'laplace', not {method!r}.")
    method = fit.structure.response.default_sampler if method == "auto" else method
    # BLAS would round differently on more threads, and a chain would magnify that.
    with running(fit.threads if threads is None else threads), blas_threads(1):
        observed = _observed(fit, data)
        config = SamplingConfig.resolve(
            sum(p.block.label_count for p in fit.structure.blocks), len(observed), **settings
        )
        count = config.n_chains * config.n_samples
        require_memory(2 * count * fit.x.size, f"{fit.structure.factor_purpose}, drawn {count:,} times,")
        problem = Problem(fit.structure, observed, fit.problem.aliasing)
        target = WhitenedPosterior(problem, Newton(problem, likelihood_of(problem), fit.theta).converge(fit.mode.x))
        posterior = (_by_nuts if method == "nuts" else _by_laplace)(fit, target, config)
    _warn_if_poor(posterior)
    return posterior


def _observed(fit: Fit, data: Any) -> Table:
    description = fit.structure.description
    weights = filter(None, (description.weights, description.frequencies))
    return usable_rows(Table.read(data, fit.record.column_names), names_in(description.response), weights)[0]


def _by_nuts(fit: Fit, target: WhitenedPosterior, config: SamplingConfig) -> PosteriorSamples:
    target.recentre()
    z, statistics = run_chains(target, target.size, config, target.chains_per_call)
    samples, hidden = _labelled(fit, target, z.reshape(-1, target.size))
    rhat, ess = rhat_and_ess(samples.reshape(*statistics.shape, -1))
    return PosteriorSamples.of(
        fit,
        samples,
        hidden,
        method="nuts",
        config=config,
        rhat=float(np.fmax.reduce(rhat)),
        ess=float(np.fmin.reduce(ess)),
        n_divergent=int(statistics["diverging"].sum()),
        _statistics={name: statistics[name].copy() for name in statistics.dtype.names or ()},
    )


def _by_laplace(fit: Fit, target: WhitenedPosterior, config: SamplingConfig) -> PosteriorSamples:
    z = np.random.default_rng(config.seed).standard_normal((config.n_chains * config.n_samples, target.size))
    checked, step = z[:_PARETO_DRAWS], target.chains_per_call
    ratios = parallel_map(
        lambda rows: target(rows)[0] + 0.5 * np.vecdot(rows, rows), np.split(checked, range(step, len(checked), step))
    )
    shape = pareto_shape(np.concatenate(ratios)) if len(checked) >= 25 else float("nan")
    return PosteriorSamples.of(
        fit, *_labelled(fit, target, z), method="laplace", config=config, rhat=1.0, ess=float(len(z)), pareto_k=shape
    )


def _labelled(fit: Fit, target: WhitenedPosterior, z: Floats) -> tuple[Floats, Floats]:
    """A row per draw: of the labels' values, and of the coefficients that differ from those."""
    blocks, hidden = fit.structure.blocks, fit.structure.hidden
    samples, others = np.empty((len(z), sum(p.block.label_count for p in blocks))), np.empty((len(z), hidden.size))

    def fill(rows: slice) -> None:
        x = target.coefficients(z[rows]) + fit.structure.center[:, None]
        x[fit.problem.aliasing.coefficients] = 0
        samples[rows] = np.concatenate([placed.block.labelled(x[placed.coefficients]) for placed in blocks]).T
        others[rows] = x[hidden].T

    step = max(1, _BATCH_NUMBERS // target.size)
    parallel_map(fill, [slice(start, start + step) for start in range(0, len(z), step)])
    return samples, others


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
