"""This module holds and summarises the draws of the predictor and the mean in new rows."""

from dataclasses import dataclass

import numpy as np

from nestla.numerics.arrays import Floats, Ints
from nestla.results.estimates import from_draws, mean_and_limits
from nestla.results.posterior.joint import BATCH_NUMBERS, JointDraws, Outcome

_FIELDS = ("eta_mean", "eta_lower", "eta_upper", "mean", "mean_lower", "mean_upper")
_COPIES = 16  # Temporaries hold up to this many copies of a batch, so batches shrink to keep within chunk_size.


@dataclass(frozen=True, eq=False)
class PosteriorPredictive:
    """Draws of `eta` on the link scale, and of `mean` without observation noise. Each is `(n_draws, n_rows)`."""

    eta: Floats
    mean: Floats
    family_kind: str
    model_class: str

    def __repr__(self) -> str:
        return f"PosteriorPredictive(n_draws={self.n_draws}, n_rows={self.n_rows}, family_kind={self.family_kind!r})"

    @property
    def shape(self) -> tuple[int, ...]:
        """Return the shape of `eta` and `mean`, which is `(n_draws, n_rows)`."""
        return self.eta.shape

    @property
    def n_draws(self) -> int:
        """Return the number of draws, over all chains."""
        return self.shape[0]

    @property
    def n_rows(self) -> int:
        """Return the number of rows predicted."""
        return self.shape[1]

    def summary(self, level: float = 0.95) -> dict[str, Floats]:
        """Return each row's mean and equal-tailed limits, on both scales."""
        summaries = (from_draws(draws, level) for draws in (self.eta, self.mean))
        return dict(zip(_FIELDS, np.vstack(list(summaries)), strict=True))


def summarise_rows(
    joint: JointDraws, shape: tuple[int, int], outcome: Outcome, level: float, chunk_size: int | None
) -> dict[str, Floats]:
    """Return each row's mean and limits, computed in batches. `shape` is the number of draws and of rows."""
    summaries = np.full((len(_FIELDS), shape[1]), np.nan)

    def reduce(places: Ints, eta: Floats) -> None:
        index, mean = outcome(places, eta)
        summaries[:, places] = np.vstack([mean_and_limits(index, level), mean_and_limits(mean, level)])

    joint.each_batch(max(1, min(BATCH_NUMBERS // shape[0], (chunk_size or shape[1]) // _COPIES)), reduce)
    return dict(zip(_FIELDS, summaries, strict=True))
