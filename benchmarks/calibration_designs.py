"""The designs of the calibration matrix. Each pairs a layout with a response, and its name gives both."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import calibration_dependent
import calibration_families
import calibration_layouts as layouts
import calibration_survival
import numpy as np
from calibration_layouts import Layout
from calibration_responses import (
    Response,
    beta,
    binomial,
    counts,
    gamma,
    gaussian,
    of_class,
    ordinal,
    student,
    tweedie,
    whole_years,
    with_null_predictor,
)


class Design(NamedTuple):
    layout: Callable[[np.random.Generator], Layout]
    response: Response
    is_integrated: bool = False
    near_boundary: tuple[str, ...] = ()  # the outputs that may be cautious, because of where their true value lies
    without: tuple[str, ...] = ()  # the outputs that are not measured


def rows(count: int) -> Callable[..., Layout]:
    return partial(layouts.rows, count)


def groups(count: int, size: int, sd: float = 1.0) -> Callable[..., Layout]:
    return partial(layouts.groups, count, size, sd=sd)


def smooth(count: int, amplitude: float, null: bool = True) -> Callable[..., Layout]:
    return partial(layouts.smooth, count, amplitude, null=null)


def threefold(layout: Callable[..., Layout], count: int, **options: float) -> Callable[..., Layout]:
    return partial(layouts.replicated, 3, partial(layout, count, **options))


EQUAL = partial(layouts.clusters, [10] * 6)
UNEQUAL = partial(layouts.clusters, [3, 5, 8, 12, 6, 30, 40, 16])
TEN = partial(layouts.clusters, [15] * 10)

# After integration a contrast takes three times as long as the fit, which the matrix cannot afford.
integrated = partial(Design, is_integrated=True, without=("contrast",))

DESIGNS = {
    **calibration_survival.designs(Design),
    "few-rows/gaussian": Design(rows(10), gaussian()),
    "few-rows/student-t": Design(rows(30), student()),
    "few-rows/binomial": Design(rows(12), binomial(20, "cloglog")),
    "few-rows/poisson": Design(rows(12), counts()),
    "few-rows/nbinomial": Design(rows(24), counts(phi=3)),
    "few-rows/zi-poisson": Design(rows(30), counts(zero=0.25)),
    "few-rows/gamma": Design(rows(14), gamma()),
    "few-rows/beta": Design(rows(16), beta()),
    "few-rows/tweedie": Design(rows(30), tweedie()),
    "few-rows/ordinal": Design(rows(30), ordinal()),
    "few-rows/weibull": Design(rows(30), of_class("weibull")),
    "few-rows/royston-parmar": Design(rows(30), of_class("royston-parmar")),
    "equal-clusters/gaussian": Design(EQUAL, gaussian()),
    "equal-clusters/poisson": Design(EQUAL, counts()),
    "equal-clusters/gamma": Design(EQUAL, gamma()),
    "equal-clusters/weibull": Design(TEN, of_class("weibull")),
    "unequal-clusters/gaussian": Design(UNEQUAL, gaussian()),
    "unequal-clusters/binomial": Design(UNEQUAL, binomial(5)),
    "unequal-clusters/nbinomial": Design(UNEQUAL, counts(phi=3)),
    "small-groups/gaussian": Design(groups(200, 2), gaussian()),
    "small-groups/binary-pairs": Design(groups(400, 2, 2.0), binomial()),
    "small-groups/binary-fives": Design(groups(200, 5), binomial()),
    "small-groups/poisson": Design(groups(300, 2), counts(-1.0)),
    "small-groups/gamma": Design(groups(200, 2, 0.7), gamma()),
    "small-groups/ordinal": Design(groups(200, 3, 1.5), ordinal()),
    "small-groups/weibull": Design(groups(200, 2, 0.8), of_class("weibull")),
    "split-plot/gaussian": Design(partial(layouts.split_plot, 6, 4), gaussian(0.7)),
    "split-plot/poisson": Design(partial(layouts.split_plot, 8, 4), counts()),
    "random-slopes/gaussian": Design(partial(layouts.random_slopes, 12, 10), gaussian(0.7)),
    "random-slopes/binomial": Design(partial(layouts.random_slopes, 15, 6), binomial(10)),
    "crossed/gaussian": Design(partial(layouts.crossed, 12, 8), gaussian()),
    "crossed/binary": Design(partial(layouts.crossed, 25, 16), binomial()),
    "weak-smooth/gaussian": Design(smooth(100, 0.5), gaussian()),
    "weak-smooth/binary": Design(smooth(250, 0.5), binomial()),
    "strong-smooth/gaussian": Design(smooth(100, 2.0), gaussian()),
    "strong-smooth/poisson": Design(smooth(100, 1.0), counts()),
    "strong-smooth/royston-parmar": Design(smooth(200, 1.2, null=False), of_class("royston-parmar")),
    "series/gaussian": Design(partial(layouts.autoregression, 120), gaussian(0.5)),
    # With no noise the series is the residual, so its band and the mean are not separate from a new response.
    "series/no-noise": Design(partial(layouts.autoregression, 80), gaussian(0.0), without=("mean", "band")),
    "series/poisson": Design(partial(layouts.random_walk, 80), counts()),
    "series/binary": Design(threefold(layouts.autoregression, 120, sd=1.3), binomial()),
    "map/binary": Design(threefold(layouts.areas, 10), binomial()),
    "map/binary-bym2": Design(threefold(layouts.mixed_areas, 10), binomial()),
    "map/binary-transect": Design(threefold(layouts.transect, 100), binomial()),
    "map/poisson": Design(partial(layouts.areas, 8), counts()),
    "map/gaussian-field": Design(partial(layouts.field, 200), gaussian(0.5)),
    "map/poisson-field": Design(partial(layouts.field, 200), counts()),
    "map/gaussian-varying-slope": Design(partial(layouts.varying_slope, 200), gaussian(0.5)),
    "map/gaussian-transect": Design(partial(layouts.transect, 80), gaussian(0.5)),
    "further/gaussian": Design(rows(30), of_class("gaussian location-scale")),
    "further/gaussian-groups": Design(groups(40, 4), with_null_predictor(gaussian(), "noise_formula")),
    "further/beta": Design(rows(60), with_null_predictor(beta(), "noise_formula")),
    "further/beta-rare": Design(rows(200), with_null_predictor(beta(7.0)._replace(intercept=-2.5), "noise_formula")),
    "further/zi-poisson": Design(groups(60, 4, 0.5), with_null_predictor(counts(1.5, zero=0.3), "zero_formula")),
    # So few extra zeros among such counts often have an estimate of none.
    "further/zi-nbinomial": Design(
        groups(24, 12, 0.5),
        with_null_predictor(counts(0.5, 1.0, 0.1), "zero_formula"),
        near_boundary=("test of zero:arm",),
    ),
    "class/link-wiggle": Design(rows(300), of_class("link wiggle")),
    "class/binomial-location-scale": Design(rows(500), of_class("binomial location-scale")),
    "class/bernoulli-marginal-slope": Design(rows(300), of_class("bernoulli marginal-slope")),
    "class/transformation-normal": Design(rows(100), of_class("transformation-normal")),
    "class/survival-location-scale": Design(rows(150), of_class("survival location-scale")),
    "class/survival-marginal-slope": Design(rows(150), of_class("survival marginal-slope")),
    "class/latent": Design(rows(150), of_class("latent")),
    "class/latent-binary": Design(rows(200), of_class("latent-binary")),
    "copy/weibull": Design(partial(layouts.copied_groups, 150, 1, 0.8), of_class("weibull")),
    "copy/binary-null": Design(partial(layouts.copied_groups, 100, 2, 0.0), binomial()),
    "copy/gaussian-few": Design(partial(layouts.copied_groups, 15, 3, -0.7), gaussian()),
    "copy/poisson-smooth": Design(partial(layouts.copied_smooth, 80, 0.6), counts(1.0)),
    "recording/sampling-weights": Design(partial(layouts.weighted_rows, 300), binomial()),
    "recording/whole-years": Design(rows(300), whole_years()),
    "integrated/gaussian-sd-10": integrated(groups(10, 4, 10.0), gaussian()),
    # Twenty such groups can hardly tell an sd of 0.3 from zero.
    "integrated/poisson-sd-0.3": integrated(groups(20, 3, 0.3), counts(1.0), near_boundary=("sd(1|g)",)),
    "integrated/binary-sd-1": integrated(groups(80, 4), binomial()),
    "integrated/binomial-sd-3": integrated(groups(20, 3, 3.0), binomial(10)),
}
DESIGNS |= calibration_dependent.designs(Design)
DESIGNS |= calibration_families.designs(Design)
