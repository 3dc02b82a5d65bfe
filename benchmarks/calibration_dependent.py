"""The calibration designs of dependent rows: a trial with dropout, a trend under AR(1) errors, and an animal model."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
from calibration_layouts import Generator, Layout, alternating
from calibration_responses import Response, gaussian
from scipy.signal import lfilter
from scipy.special import expit

import nestla

# These layouts draw their own errors, as the column `error`.
WITH_ERRORS = Response(
    lambda rng, eta, columns: {"y": eta + columns["error"]},
    lambda eta, _: eta,
    {"family": "gaussian"},
    1.0,
    "continuous",
)


def trial(count: int, rng: Generator, visits: int = 4, **options: Any) -> Layout:
    """Return subjects who drop out more often after a high response, and so about a third by the last visit.

    Visits are counted back from the last, so `arm` is the difference there. The withheld row is a new subject's last.
    """
    lag, sd = np.abs(np.subtract.outer(*[np.arange(visits)] * 2)), np.linspace(1, 2, visits)
    errors = rng.multivariate_normal(np.zeros(visits), (0.3 + 0.7 * 0.6**lag) * np.outer(sd, sd), count + 1)
    stays = rng.random(errors.shape) > expit(errors / sd - 2.2)
    is_seen = np.insert(stays[:, :-1], 0, True, axis=1).cumprod(axis=1) > 0
    is_seen[-1] = np.arange(visits) == visits - 1
    g, visit = is_seen.nonzero()
    columns = {"g": g, "to_go": visits - 1 - visit, "arm": g % 2 - 0.5, "error": errors[is_seen]}
    terms, options = ("C(to_go)", "arm:C(to_go)"), {"correlation": "us(to_go|g)", **options}
    return Layout(columns, terms, 0.3 * visit, "arm", options=options)


def trend(count: int, series: int, rng: Generator, rho: float = 0.6) -> Layout:
    """Return a wave in time, seen in series with AR(1) errors. The withheld row belongs to a new series."""
    innovations = rng.normal(size=(series, count))
    innovations[:, 1:] *= np.sqrt(1 - rho**2)
    g, t = np.divmod(np.append(np.arange(series * count), series * count + rng.integers(count)), count)
    curve, errors = 1.5 * (np.sin(5 * t / count) + t / count), lfilter([1], [1, -rho], innovations)
    columns = {"g": g, "t": t, "x": t / count, "arm": t // 10 % 2 - 0.5, "error": np.append(errors, rng.normal())}
    return Layout(columns, ("s(x)",), curve - curve[:-1].mean(), banded="s(x)", options={"correlation": "ar1(t|g)"})


def herd(size: int, heritability: float, rng: Generator, generations: int = 4, sires: int = 10) -> Layout:
    """Return generations that are bred at random, where the residual sd is 1. The withheld animal has no record."""
    count, variance = size * generations + 1, heritability / (1 - heritability)
    before = np.arange(count - size) // size * size
    parents = before + rng.integers([[0], [size // 2]], [[sires], [size]], (2, before.size))
    table = pd.DataFrame(np.pad(parents.T * 1.0, ((size, 0), (0, 0)), constant_values=np.nan), columns=["sire", "dam"])
    pedigree = nestla.pedigree(table.assign(id=np.arange(count)))
    root = np.linalg.cholesky(pedigree.matrix.toarray())
    values = np.linalg.solve(root.T, rng.normal(0, np.sqrt(variance / pedigree.mean_variance), count))
    columns, options = {"animal": np.arange(count), "arm": alternating(count)}, {"matrices": {"A": pedigree}}
    return Layout(columns, ("related(animal, precision=A)",), values, options=options, icc=heritability)


def designs(design: Callable[..., Any]) -> dict[str, Any]:
    return {
        "dependent/dropout": design(partial(trial, 60), WITH_ERRORS),
        "dependent/dropout-kenward-roger": design(partial(trial, 30, ddf="kenward-roger"), WITH_ERRORS),
        "dependent/ar1-one-series": design(partial(trend, 200, 1), WITH_ERRORS),
        "dependent/ar1-five-series": design(partial(trend, 40, 5), WITH_ERRORS),
        "dependent/heritability": design(partial(herd, 60, 0.4), gaussian()),
    }
