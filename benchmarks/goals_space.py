"""Speed goals of Matérn fields. A fit counts only if its error at held-out places is within 2% of the peer's."""

from functools import partial

import numpy as np
import pandas as pd
from goal import Goal, no_worse, summarised
from scipy.ndimage import map_coordinates
from scipy.special import expit
from stopwatch import Peer

import nestla

HELD_OUT, MOST_EXTRA_ERROR = 2_000, 0.02
ROUGH, SMOOTH = (0.5, 0.1), (2.5, 0.4)  # the smoothness and the range


def surface(rng, nu, reach, side=2048):
    """A Matérn field of sd 1 on the unit square, as a function of points (n, 2). It is a quarter of a torus."""
    waves = (np.pi * np.fft.fftfreq(side, 1 / side)) ** 2
    amplitude = (8 * nu / reach**2 + waves[:, None] + waves) ** (-(nu + 1) / 2)
    grid = np.fft.ifft2(amplitude * np.fft.fft2(rng.normal(size=(side, side)))).real / np.sqrt(np.mean(amplitude**2))
    return lambda points: map_coordinates(grid, points.T * side / 2, order=1)


def field(rng, kind, rows, is_binary=False):
    truth = surface(rng, *kind)(points := rng.uniform(size=(HELD_OUT + rows, 2)))
    y = rng.binomial(1, expit(truth)) if is_binary else rng.normal(truth, 0.5)
    return pd.DataFrame(points, columns=["east", "north"]).assign(
        truth=truth, test=(np.arange(y.size) < HELD_OUT) * 1, y=y
    )


def evolving(rng, rows=2_000, years=10, rho=0.7):
    points, year = rng.uniform(size=(rows, 2)), rng.integers(years, size=rows)
    lags = np.subtract.outer(np.arange(years), np.arange(years))
    fields = np.linalg.cholesky(rho ** np.abs(lags)) @ [surface(rng, 1, 0.3, 256)(points) for _ in range(years)]
    return pd.DataFrame(points, columns=["east", "north"]).assign(t=year, y=rng.normal(fields[year, range(rows)], 0.5))


def fitted(table, nu):
    return summarised(nestla.fit(table[HELD_OUT:], f"y ~ matern(east, north, nu={nu})")), table[:HELD_OUT]


def as_accurate(result, error):
    model, test = result
    return no_worse(np.sqrt(np.mean((model.predict(test).eta - test.truth) ** 2)), error, "error", MOST_EXTRA_ERROR)


def vecchia(kind, likelihood="gaussian", neighbours=10):
    """GPBoost, which is told the true smoothness."""
    train, test = f"d[{HELD_OUT}:]", f"d[:{HELD_OUT}]"
    options = f"cov_fct_shape={kind[0]}, gp_approx='vecchia', num_neighbors={neighbours}, likelihood='{likelihood}'"
    options += ", matrix_inversion_method='cholesky'"  # which is quicker at these sizes than iterating
    new = f"gp_coords_pred={test}[['east', 'north']], X_pred={test}[['test']], predict_response=False"
    return Peer(
        f"gpboost.GPModel(gp_coords={train}[['east', 'north']], {options}).fit(y={train}.y, X=1 - {train}[['test']])",
        f"numpy.sqrt(numpy.mean((m.predict({new})['mu'] - {test}.truth) ** 2))",
        "gpboost",
    )


_BAM = Peer(
    "bam(y ~ te(east, north, k = 20), data = d[d$test == 0, ], discrete = TRUE)  # truth\n",
    "sqrt(mean((predict(m, d[d$test == 1, ], discrete = FALSE) - d$truth[d$test == 1])^2))",
)


def _goal(kind, rows, ratio, peer, is_binary=False, nu=1):
    data = partial(field, kind=kind, rows=rows, is_binary=is_binary)
    return Goal(data, partial(fitted, nu=nu), ratio, peer, as_accurate)


GOALS = {
    "field_rough_5k": _goal(ROUGH, 5_000, 2, vecchia(ROUGH)),
    "field_rough_5k_logit": _goal(ROUGH, 5_000, 2, vecchia(ROUGH, "bernoulli_logit", 5), is_binary=True),
    "field_rough_100k": _goal(ROUGH, 100_000, 15, vecchia(ROUGH)),
    "field_smooth_5k": _goal(SMOOTH, 5_000, 10, vecchia(SMOOTH, neighbours=20)),
    # bam's basis is sized by hand, and we are told that the field is smooth. So many rows can tell that from nu=1.
    "field_smooth_100k": _goal(SMOOTH, 100_000, 1, _BAM, nu=2),
    "field_in_time": Goal(
        evolving, lambda table: summarised(nestla.fit(table, "y ~ matern(east, north, group=t, over=ar1)")), 2
    ),
}
