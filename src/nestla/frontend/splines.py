"""This module places the knots of a baseline or flexible link, and adds the predictors that hold its slopes."""

from dataclasses import replace

import numpy as np

from nestla.data.table import Table
from nestla.engines.fitting.stages import pilot_fit
from nestla.errors import DataContractError, ModelValidationError, warn
from nestla.families.base import Family
from nestla.families.curves import CurveFamily, Survival
from nestla.families.indexed import LinkWiggle
from nestla.families.transformation import Transformation
from nestla.formula.expressions import names_in, numbers
from nestla.formula.options import Options
from nestla.frontend.sides import RightSide
from nestla.model.description import Description, LinearPredictor
from nestla.model.response import observe
from nestla.numerics.arrays import Floats, evenly
from nestla.numerics.calculus.splines import MonotoneSpline
from nestla.results.prediction.predictors import predict
from nestla.terms.smooths.baseline import Baseline
from nestla.terms.smooths.link_slopes import LinkSlopes
from nestla.terms.smooths.roughness import WIGGLE_OPTIONS, Wiggle
from nestla.terms.training import Training

_BASELINE_KNOTS = 8  # More knots follow a sharper hazard, but each adds a coefficient that every row touches.
_EVENTS_PER_KNOT = 10  # Fewer events for each knot give a small sample a more flexible but noisier baseline.
_OTHER_KNOTS = 10  # More knots let a link or a transformation bend more sharply, and slow the fit.
_MOST_TALLIED = 8192  # Tallying more distinct responses places the knots more exactly, and takes more memory.


def with_baseline(description: Description, main: RightSide, data: Training, is_straight: bool) -> Description:
    """Return the description with a monotone spline baseline. One that `is_straight` has no interior knots."""
    family, call = (
        description.family.learned_from(description.response, data.observed, description.frequencies),
        main.directives.get("timewiggle"),
    )
    assert isinstance(family, Transformation)
    # Whatever a transformation to normality leaves of heavy tails is taken for a larger scale. So its knots crowd
    # towards the ends, and a penalty on second differences lets its log slopes keep falling there.
    wiggle = Wiggle(0 if is_straight else None, (1,) if isinstance(family, Survival) else (2,))
    wiggle = wiggle.with_options(Options(call, (*WIGGLE_OPTIONS, "by"))) if call else wiggle
    spline, slope = spline_at_events(replace(description, family=family), data, wiggle.internal_knots)
    family = replace(family, spline=spline, typical=spline.anchor)
    term = Baseline(family, description.response, slope, wiggle, main.strata)
    first, *others = description.predictors
    own = [LinearPredictor((term,) * (k == 0), (), each.name) for k, each in enumerate(family.of_spline)]
    return replace(description, family=family, predictors=(first, *own, *others))


def spline_at_events(
    description: Description, data: Training, count: int | None = None
) -> tuple[MonotoneSpline, float]:
    """Return a spline with `count` interior knots at quantiles of the events, and a slope at which it can start."""
    family, (every, events) = description.family, _tallied(description, data)
    assert isinstance(family, CurveFamily)
    if is_survival := isinstance(family, Survival):
        events[every == 0] = 0  # A Cox model allows events there, which have no log time.
    if every.size == 1 or not events.any():
        raise DataContractError(f"'{description.response.text}' is the same in every row, so it has no shape to find.")
    u, counts, last = family.clock(every[events > 0]), events[events > 0], float(family.clock(every[-1:])[0])
    if count is None:
        count = min(_BASELINE_KNOTS, int(counts.sum()) // _EVENTS_PER_KNOT) if is_survival else _OTHER_KNOTS
    shares = np.linspace(0, 1, min(count, max(u.size - 2, 0)) + 2)
    knots = np.unique(_quantiles(u, counts, shares if is_survival else np.sin(shares * np.pi / 2) ** 2))
    if is_survival and u.size == shares.size:  # quantiles would merge, and skip points of a short grid
        knots = u
    anchor = float(_quantiles(u, counts, np.array(0.5)))
    spread = np.sqrt(np.average(np.square(u - anchor), weights=counts))
    # The slope starts low enough that no row's hazard is enormous.
    return MonotoneSpline(knots, anchor), 1 / max(spread, (last - anchor) / 3)


def _tallied(description: Description, data: Training) -> tuple[Floats, Floats]:
    """Return the sorted distinct responses and the number of events at each, as two arrays of one length."""
    family, response = description.family, description.response
    assert isinstance(family, CurveFamily)
    distinct = data.observed.distinct(lambda part: family.response_in(response, part).numbers())
    values = distinct[evenly(len(distinct), _MOST_TALLIED)]

    def events(table: Table, counts: Floats) -> Floats:
        rows = observe(description, table)
        return np.bincount(np.searchsorted(values, rows.y), counts * rows.event, values.size).astype(np.float64)

    return values, data.sum(events)


def _quantiles(values: Floats, counts: Floats, shares: Floats) -> Floats:
    """Return quantiles of sorted values, each repeated `counts` times, by NumPy's and R's default rule.

    `values` and `counts` have shape (n,), and the result has the shape of `shares`.
    """
    counts = counts / min(counts.min(), 1)
    last = counts.cumsum() - 1
    return np.interp(shares * last[-1], np.column_stack([last - counts + 1, last]).ravel(), values.repeat(2))


def with_flexible_link(description: Description, main: RightSide, observed: Table) -> Description:
    """Return the description with a monotone spline in its link. A pilot fit gives the range of the knots."""
    family, call = description.family, main.directives.get("linkwiggle")
    predicts_inverse_link = type(family).predictands is Family.predictands
    is_plain = predicts_inverse_link and family.has_likelihood and not isinstance(family, CurveFamily)
    if len(description.predictors) > 1 or not (is_plain and family.has_intercept):
        raise ModelValidationError("A flexible link needs a standard model with one predictor and one mean.")
    wiggle = Wiggle(_OTHER_KNOTS, (0, 1, 2))
    wiggle = wiggle.with_options(Options(call, WIGGLE_OPTIONS)) if call else wiggle
    if not wiggle.internal_knots:
        return description
    pilot = pilot_fit(description, observed)
    eta = predict(pilot, observed, with_variance=False).mean[0]
    counts = np.ones(eta.size) if description.frequencies is None else numbers(description.frequencies, observed)
    order = np.argsort(eta)
    low, anchor, high = _quantiles(eta[order], counts[order], np.array([0.01, 0.5, 0.99]))
    if not high - low > 1e-6 * pilot.structure.units.max():
        raise ModelValidationError("A flexible link needs covariates that make the predictor vary, and these do not.")
    if len(set(names_in(*main.inputs))) == 1 and pilot.structure.in_role("smooth"):
        warn(
            "The only covariate enters through a smooth, so nothing but the penalties tells the link from that smooth."
        )
    spline = MonotoneSpline(np.linspace(low, high, wiggle.internal_knots + 2), float(anchor))
    family = LinkWiggle(pilot.family, spline, link=family.link)
    term = LinkSlopes(spline.size, family.pinned, wiggle)
    own = (LinearPredictor((term,) * (k == 0), (), slot.name) for k, slot in enumerate(family.own))
    return replace(description, family=family, predictors=(pilot.structure.description.predictors[0], *own))
