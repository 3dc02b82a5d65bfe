"""The calibration designs of the Cox model, changing effects, intervals and relative survival."""

from collections.abc import Callable
from functools import partial

import calibration_layouts as layouts
import numpy as np
from calibration_layouts import Layout
from calibration_responses import HORIZON, TIME, Response, of_class
from scipy.integrate import quad

_COX = {"survival_likelihood": "cox"}


def visited(times: np.ndarray, rng: np.random.Generator) -> dict[str, np.ndarray]:
    """Return the two of each row's own six visits between which its time fell. An open end is missing."""
    visits = rng.uniform(0.1, 0.8, (times.size, 6)).cumsum(axis=1)
    padded, passed = np.pad(visits, ((0, 0), (1, 1)), constant_values=np.nan), (visits < times[:, None]).sum(axis=1)
    return {"low": padded[np.arange(times.size), passed], "high": padded[np.arange(times.size), passed + 1]}


def weibull_times(rng: np.random.Generator, eta: np.ndarray) -> np.ndarray:
    return (rng.exponential(size=eta.size) * np.exp(-eta)) ** (1 / 1.4)


def with_background(rng: np.random.Generator, eta: np.ndarray) -> dict[str, np.ndarray]:
    """Return the first of a Weibull time and one with a known constant hazard, which is the column `rate`."""
    rate, end = rng.uniform(0.05, 0.6, eta.size), rng.uniform(0.5, 4, eta.size)
    time = np.minimum(weibull_times(rng, eta), rng.exponential(1 / rate))
    return {"exit": np.minimum(time, end), "event": (time <= end) * 1, "rate": rate}


def of_weibull(draw: Callable, left: str, **options: str) -> Response:
    def mean(eta, _):
        return np.exp(-(TIME**1.4) * np.exp(eta))

    return Response(lambda rng, eta, _: draw(rng, eta), mean, options, left=left)


def changing(trend: float, **options: str) -> Response:
    """Return times with the hazard 0.6 exp(η), which where `v` is 1 is multiplied by exp(trend t - 0.7)."""

    def cumulative(time, v):
        return 0.6 * np.where(v, np.exp(-0.7) * (np.expm1(trend * time) / trend if trend else time), time)

    def draw(rng, eta, columns):
        loads, grid = rng.exponential(size=eta.size) * np.exp(-eta), np.linspace(0, 5, 5001)
        time = np.choose(columns["v"], [np.interp(loads, cumulative(grid, v), grid) for v in (0, 1)])
        end = rng.uniform(1, 4, eta.size)
        return {"exit": np.minimum(time, end), "event": (time <= end) * 1}

    def mean(eta, columns):
        return np.exp(-cumulative(TIME, columns["v"]) * np.exp(eta))

    gain = quad(lambda t: np.exp(-cumulative(t, 1)) - np.exp(-cumulative(t, 0)), 0, HORIZON)[0]
    further = {"hazard ratio": np.exp(trend * TIME - 0.7), "restricted mean": gain} | ({} if trend else {"tv(v)": 0.0})
    return Response(draw, mean, options, further=further, left="Surv(exit, event)")


def with_term(term: str, count: int, rng: np.random.Generator) -> Layout:
    return layouts.rows(count, rng)._replace(terms=(term,))


def matched(count: int, size: int, rng: np.random.Generator) -> Layout:
    """Return sets that have rows in both arms, and a baseline each."""
    sets = np.append(np.arange(count).repeat(size), 0)
    return Layout({"set": sets, "arm": layouts.alternating(sets.size)}, ("strata(set)",), rng.normal(size=count)[sets])


def designs(design: type) -> dict[str, tuple]:
    cox = of_class("royston-parmar")._replace(options=_COX)
    intervals = of_weibull(lambda rng, eta: visited(weibull_times(rng, eta), rng), 'Surv(low, high, type="interval2")')
    relative = of_weibull(with_background, "Surv(exit, event)", background_hazard="rate")
    varying, groups = partial(with_term, "tv(v)", 300), partial(layouts.groups, 200, 2, sd=0.8)
    return {
        "survival/few-rows/cox": design(partial(layouts.rows, 40), cox),
        "survival/equal-clusters/cox": design(partial(layouts.clusters, [15] * 10), cox),
        "survival/small-groups/cox": design(groups, cox),
        "survival/strong-smooth/cox": design(partial(layouts.smooth, 200, 1.2), cox),
        # A curve from so few rows is a few large steps, whose limits are those of survfit and no better.
        "survival/matched-pairs/cox": design(partial(matched, 100, 2), cox, without=("mean", "contrast")),
        "survival/integrated/cox": design(partial(layouts.groups, 30, 6, sd=0.7), cox, True, without=("contrast",)),
        "survival/waning/cox": design(varying, changing(0.6, **_COX)),
        "survival/waning/royston-parmar": design(varying, changing(0.6)),
        "survival/constant/cox": design(varying, changing(0.0, **_COX)),
        "survival/constant/royston-parmar": design(varying, changing(0.0)),
        "survival/intervals": design(partial(layouts.rows, 150), intervals),
        "survival/relative": design(partial(layouts.rows, 300), relative),
    }
