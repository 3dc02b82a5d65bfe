"""For competing risks, matched draws of two cause-specific models give the cumulative incidence of the first."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike
from scipy.special import exprel

from nestla.engines.fitting.fit import Fit
from nestla.engines.mcmc.config import SamplingConfig
from nestla.errors import ModelValidationError
from nestla.families.curves import Survival
from nestla.numerics.arrays import Floats, Ints, read_only
from nestla.numerics.runtime.memory import require_memory
from nestla.numerics.runtime.threads import blas_threads, parallel_map, running
from nestla.results.estimates import from_draws, tails
from nestla.results.posterior.joint import BATCH_NUMBERS, JointDraws, JointSurvival
from nestla.results.posterior.samples import PosteriorSamples
from nestla.results.posterior.sampling import sample
from nestla.results.prediction.readings import read_times

_STEPS = 200  # The hazards' ratio is taken as constant within a step. More steps are more accurate, and slower.
_SETTINGS = ("samples", "warmup", "chains", "target_accept", "seed")


@dataclass(frozen=True, eq=False)
class CumulativeIncidenceDraws:
    """The probability of having failed from the target cause.

    `draws` has the shape `(n_draws, n_rows, n_times)`. `mean`, `lower` and `upper` have `(n_rows, n_times)`.
    """

    draws: Floats
    times: Floats
    level: float
    mean: Floats
    lower: Floats
    upper: Floats

    def __repr__(self) -> str:
        return f"CumulativeIncidenceDraws(n_draws={self.n_draws}, n_rows={self.n_rows}, n_times={self.n_times})"

    @property
    def shape(self) -> tuple[int, ...]:
        """Return the shape of `draws`, which is `(n_draws, n_rows, n_times)`."""
        return self.draws.shape

    @property
    def n_draws(self) -> int:
        """Return the number of pairs of draws."""
        return self.shape[0]

    @property
    def n_rows(self) -> int:
        """Return the number of rows predicted."""
        return self.shape[1]

    @property
    def n_times(self) -> int:
        """Return the number of times asked for."""
        return self.shape[2]


@dataclass(frozen=True, eq=False)
class PairedPosteriorSamples:
    """Two independent posteriors, matched draw by draw."""

    target: PosteriorSamples
    competing: PosteriorSamples

    @property
    def n_draws(self) -> int:
        """Return the number of pairs of draws."""
        return self.target.n_draws

    def cumulative_incidence(self, new_data: Any, times: ArrayLike, level: float = 0.95) -> CumulativeIncidenceDraws:
        """Return ∫ h₁ exp(-H₁ - H₂) from zero to each time, for each pair of draws, with the target as cause 1.

        The integral takes at least 200 steps, and is exact for constant hazards.
        """
        tails(level)  # which checks it before the work
        times, posteriors = read_times(times), (self.target, self.competing)
        # The ratio of the hazards changes fastest near zero, so the steps are shortest there.
        grid, places = np.unique(
            np.append(times, times.max(initial=0) * np.linspace(0, 1, _STEPS + 1) ** 2), return_inverse=True
        )
        with running(self.target._model().threads), blas_threads(1):
            table = self.target._model().read(
                new_data, [name for each in posteriors for name in each._model().covariate_names]
            )
            size = self.n_draws * len(table)
            require_memory(size * (2 * times.size + 10), f"Holding {self.n_draws:,} draws of {len(table):,} curves")
            causes = [(joint := each._joint(table, JointSurvival), _predictors(joint, each)) for each in posteriors]
            draws = np.empty((self.n_draws, len(table), times.size))

            def fill(rows: Ints) -> None:
                curves, total = [joint.curves(rows, eta[:, rows]) for joint, eta in causes], 0.0
                before = np.zeros((2, 1, 1))
                for place, time in enumerate(grid):
                    after = np.maximum([-each.log_survival(np.array(time)) for each in curves], before).clip(max=1e100)
                    steps = after - before
                    total = total + np.exp(-before.sum(axis=0)) * exprel(-steps.sum(axis=0)) * steps[0]
                    asked = np.flatnonzero(places[: times.size] == place)
                    draws[:, rows[:, None], asked] = np.transpose(total)[..., None]
                    before = after

            step = max(1, BATCH_NUMBERS // (4 * self.n_draws))
            parallel_map(fill, np.split(np.arange(len(table)), range(step, len(table), step)))
        summaries = from_draws(draws, level)
        return CumulativeIncidenceDraws(read_only(draws), read_only(times), level, *map(read_only, summaries))


def _predictors(joint: JointDraws, posterior: PosteriorSamples) -> Floats:
    """Return all the draws of the predictors (K, n, draws)."""
    eta = np.full((posterior._model().structure.response.predictors, joint.rows, posterior.n_draws), np.nan)
    joint.each_batch(
        max(1, BATCH_NUMBERS // posterior.n_draws), lambda rows, own: eta.__setitem__((..., rows, slice(None)), own)
    )
    return eta


def sample_paired(fits: tuple[Fit, Fit], tables: tuple[Any, Any], **options: Any) -> PairedPosteriorSamples:
    """Sample two survival models with the same settings and independent seeds."""
    for fit, role in zip(fits, ("target", "competing"), strict=True):
        if not isinstance(fit.family, Survival):
            raise ModelValidationError(
                f"sample_paired needs two survival models, but the {role} one is {fit.family.title}."
            )
    rows = max(fit.problem.totals.rows for fit in fits)
    given = {name: options.pop(name, None) for name in _SETTINGS}
    config = SamplingConfig.resolve(max(fit.label_count for fit in fits), rows, **given)
    given |= {"samples": config.n_samples, "warmup": config.n_warmup, "chains": config.n_chains}
    seeds = np.random.SeedSequence(config.seed).generate_state(2).tolist()
    return PairedPosteriorSamples(
        *(
            sample(fit, table, **options, **given | {"seed": seed})
            for fit, table, seed in zip(fits, tables, seeds, strict=True)
        )
    )
