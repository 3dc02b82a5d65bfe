"""`Model.check` tests the residuals of a model, and suggests what to try next."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from scipy.special import ndtr

from nestla.arguments import optional_module
from nestla.data.column import Column
from nestla.data.table import Table
from nestla.engines.fitting.fit import Fit
from nestla.errors import DataContractError, listing, plural
from nestla.families.base import Family
from nestla.families.curves import Survival
from nestla.formula.expressions import evaluate
from nestla.model.response import observe
from nestla.numerics.arrays import Floats, Ints
from nestla.results.checking.correlation import Series, Sites, serial_test, series_in, sites_in, spatial_test
from nestla.results.checking.hazards import drifts
from nestla.results.checking.residuals import QuantileResiduals, Residuals, residual_stream, residuals_of
from nestla.results.checking.statistics import Test, cells_of, distance_from_normal, excess_of, pattern_among, sizes_of
from nestla.results.effects.terms import Component, components_of
from nestla.results.prediction.given_rows import GivenRows
from nestla.results.summaries.summary import Section, Summary
from nestla.terms.follow_up import TimeVarying

MOST_ROWS = 20_000  # A larger sample finds fainter faults, and takes longer.
_FEWEST_ROWS = 5  # With fewer residuals the tests mean nothing, so the check is refused.
_SIGNIFICANCE = 0.002  # A dozen tests are made, so a higher level would give false advice often.
_DOUBT = 0.01  # Below this a test is mentioned, though it gives no advice. A higher level would mention chance often.
# With many rows any fault is significant, so advice also needs a statistic above these. Lower values flag trivial
# faults, and higher ones miss real faults.
_NOTABLE_DISTANCE = 0.08  # from the normal distribution
_NOTABLE_SHARE = 0.002  # of the residual variance that a pattern explains
_NOTABLE_CORRELATION = 0.05  # between neighbouring residuals
_NOTABLE_EXCESS = 1.1  # the ratio of the variance, or the zeros, to what is expected
_NOTABLE_OUTLIERS = 2.0  # the ratio of the outliers to those expected
_OUTLIER = 3.0  # A higher cut-off tests further into the tails, where there are fewer residuals to count.
_CELLS = 10  # More cells along the predictor find finer patterns, with less power for broad ones.
_CELLS_PER_FUNCTION = 3  # The same holds along a smooth, whose cells must be finer than its basis.


class Finding(NamedTuple):
    name: str
    statistic: float
    p_value: float
    advice: str  # empty if the check is passed


class Check(Summary):
    """The checks of a model. It prints as tables, followed by what to try next.

    Its fields are `tests`, `over_time`, `terms`, `advice` and `residuals`.
    """

    def __init__(
        self,
        fields: dict[str, Any],
        heading: list[str],
        sections: list[Section],
        axis: str,
        survival: tuple[Fit, Table] | None,
    ) -> None:
        super().__init__(fields, heading, sections, fields["advice"] or [_verdict(fields)])
        self._axis, self._survival = axis, survival

    def plot(self) -> Any:
        """Return a Matplotlib figure of the quantile residuals: a Q-Q plot, a scatter plot and a histogram.

        A survival model also shows Kaplan-Meier curves under the fitted ones.
        """
        return self._drawn_on(optional_module("matplotlib.pyplot", "plot").figure)

    def _drawn_on(self, new_figure: Callable[..., Any]) -> Any:
        from nestla.results.plots.residuals import residual_figure
        from nestla.results.plots.survival import observed_curves

        first = observed_curves(*self._survival) if self._survival else []
        return residual_figure(new_figure, self["residuals"], self["predictor"], self._axis, first)


def check(
    fit: Fit, given: GivenRows, seed: int | None, time: Column | None = None, coordinates: Sequence[Column] = ()
) -> Check:
    """Run every test that applies to the model, on at most `MOST_ROWS` of the given rows.

    `time` and `coordinates` are any columns of those rows along which the user suspects a correlation.
    """
    rng, are_fitted = residual_stream(seed), given.are_fitted(fit)
    chosen, total = _sample(fit, given.table, rng)
    table = given.table.take(chosen)
    residuals = residuals_of(fit, table, given if are_fitted else None)
    scored = residuals.quantile_residuals(rng)
    if (is_known := np.isfinite(scored.scores)).sum() < _FEWEST_ROWS:
        raise DataContractError(
            f"A check needs {_FEWEST_ROWS} rows that the other rows can predict, and there are {is_known.sum()}."
        )
    whole = np.full(len(given.table), np.nan)
    whole[chosen] = scored.scores

    def scores_of(rows: Ints) -> Floats:
        if total <= MOST_ROWS:
            return whole[rows]
        return residuals_of(fit, given.table.take(rows), given if are_fitted else None).quantile_residuals(rng).scores

    scored, seen = (QuantileResiduals(*(values[is_known] for values in scored)), are_fitted * is_known.sum() / total)
    findings = [
        *_counts(fit, residuals, rng, scored, residuals.rows.y[is_known], are_fitted * len(table) / total),
        *_shape(fit.family, scored.scores),
        *_along_predictor(fit, scored, rng),
    ]
    for series in series_in(fit, given.table, time):
        findings += _serial(fit, series, scores_of)
    distinct = np.flatnonzero(np.isfinite(whole))
    for sites in sites_in(fit, given.table.take(distinct), [column.take(distinct) for column in coordinates]):
        findings += _spatial(sites, whole[distinct])
    terms, over_time = list(_terms(fit, table.take(is_known), scored.scores, seen)), list(_over_time(fit, table))
    advice = [finding.advice for finding in findings + over_time] + [record["advice"] for record in terms]
    heading = [f"Quantile residuals of {plural(scored.scores.size, 'row')}" + ("" if are_fitted else " of new data")]
    heading[0] += f", a sample of {total:,.0f}" * (total > MOST_ROWS)
    censored = np.count_nonzero(np.asarray(residuals.rows.event)[is_known] == 0)
    heading += [f"{censored:,} are censored, and are drawn from beyond their times."] * bool(censored)
    heading += [f"{plural(int((~is_known).sum()), 'row')} that no others can predict had none."] * (not is_known.all())
    # With random effects a fitted value is correlated with its residual, so the plot uses the cavity's mean.
    is_shrunk = are_fitted and bool(fit.structure.in_role("random"))
    fields = {
        "residuals": scored.scores,
        "predictor": scored.cavity_mean if is_shrunk else scored.fitted,
        "tests": {finding.name: finding._asdict() for finding in findings},
        "terms": {record["name"]: record for record in terms},
        "over_time": {finding.name: finding._asdict() for finding in over_time},
        "advice": list(dict.fromkeys(filter(None, advice))),
    }
    patterns = [
        [r["name"], r["size"], r["edf"], f"{r['statistic']:.1%}", r["p_value"], "!" * bool(r["advice"])] for r in terms
    ]
    sections = [
        _section("Residuals", findings),
        _section("Effects that change with time", over_time),
        Section("Basis size and linearity", ["", "Coefficients", "edf", "Pattern left", "p-value", ""], patterns),
    ]
    axis = residuals.cavity_label if is_shrunk else "Linear predictor"
    return Check(fields, heading, sections, axis, (fit, table) if isinstance(fit.family, Survival) else None)


def _verdict(fields: dict[str, Any]) -> str:
    """Return what to say where no test calls for advice."""
    records = [record for key in ("tests", "over_time", "terms") for record in fields[key].values()]
    if not (doubtful := [record["name"] for record in records if record["p_value"] < _DOUBT]):
        return "These checks find nothing wrong."
    return (
        f"{listing(doubtful)}: the p-value is below {_DOUBT:g}, but the departure is small, or could be chance among "
        f"{len(records)} tests. Look at plot() before changing the model."
    )


def _section(title: str, findings: list[Finding]) -> Section:
    rows = [[name, f"{statistic:.3f}", p_value, "!" * bool(advice)] for name, statistic, p_value, advice in findings]
    return Section(title, ["", "Statistic", "p-value", ""], rows)


def _sample(fit: Fit, table: Table, rng: np.random.Generator) -> tuple[Ints, float]:
    """Return a systematic sample of the rows, in proportion to their frequencies, and the total frequency."""
    ends = np.cumsum(np.broadcast_to(observe(fit.structure.description, table).copies, len(table)))
    # Fractional frequencies are weights, so their total is not a number of rows.
    count = int(min(ends[-1] if (ends == np.rint(ends)).all() else len(table), MOST_ROWS))
    places = (np.arange(count) + rng.random(count)) * (ends[-1] / count)
    return np.searchsorted(ends, places, side="right").clip(max=len(table) - 1), float(ends[-1])


def _finding(name: str, test: Test, notable: float, advice: str) -> Finding:
    """Return a test's result, with the advice only if the p-value is small and the statistic exceeds `notable`."""
    return Finding(name, *test, advice * bool(test.p_value < _SIGNIFICANCE and test.statistic > notable))


def _counts(
    fit: Fit, residuals: Residuals, rng: np.random.Generator, scored: QuantileResiduals, y: Floats, seen: float
) -> Iterator[Finding]:
    """Test counts `y` (n,) for overdispersion and excess zeros. `seen` is the share of the training rows among them."""
    family, is_bounded = fit.family, fit.family.means[1] == 1
    if (
        not family.support.is_discrete
        or family.scores is not None
        or "pearson" not in family.residual_kinds
        or (is_bounded and np.max(residuals.rows.trials) <= 1)
    ):
        return
    if not family.plain.auxiliaries:
        squares = np.square(residuals.of_kind("pearson", rng))
        squares = squares[np.isfinite(squares)]
        freedom = max(squares.size - seen * fit.edf.sum(), 1.0)
        ratio = float(squares.sum() / freedom)
        error = np.sqrt(max((squares / ratio).var(), 2) / freedom)
        remedy = "a random effect with a level for each row" if is_bounded else 'family="nbinomial"'
        advice = f"The variance is {ratio:.3g} times what the family allows, so intervals are too narrow. Try {remedy}."
        yield _finding("Overdispersion", Test(ratio, float(ndtr(-np.log(ratio) / error))), _NOTABLE_EXCESS, advice)
    if not is_bounded:
        found, chances = int((y == 0).sum()), scored.chance_of_zero
        remedy = "Try a zero-inflated family, or look for a missing term."
        if not family.plain.auxiliaries:
            remedy = 'If family="nbinomial" leaves too many, try a zero-inflated family.'
        elif any(auxiliary.keyword == "zero_formula" for auxiliary in family.auxiliaries):
            remedy = "Look for a missing term, in the formula or in a zero_formula."
        advice = f"There are {found:,} zeros where the model expects {chances.sum():,.0f}. {remedy}"
        test = excess_of(found, chances.sum(), float(chances @ (1 - chances)))
        yield _finding("Zeros, over those expected", test, _NOTABLE_EXCESS, advice)


def _shape(family: Family, z: Floats) -> Iterator[Finding]:
    """Test the quantile residuals `z` (n,) for normality and for outliers."""
    centred = (z - z.mean()) / z.std()
    skewness, is_real = float(np.mean(centred**3)), family.support.limits[0] == -np.inf
    remedy = "Try another family, or look for a missing term."
    if family.shape_advice:
        remedy = family.shape_advice
    elif is_real and skewness > 0.5:
        remedy = 'They are skewed to the right: for a positive response try family="gamma", or model its log.'
    elif is_real and np.mean(centred**4) > 3.5:
        remedy = 'Their tails are heavy: try family="student-t".'
    elif z.std() < 0.9:
        remedy = "They vary less than the family implies, so intervals may be too wide."
    advice = f"The residuals do not have the shape that the {family.label} family implies. {remedy}"
    yield _finding("Distance from normal", distance_from_normal(z), _NOTABLE_DISTANCE, advice)
    found, expected = int((np.abs(z) > _OUTLIER).sum()), 2 * ndtr(-_OUTLIER) * z.size
    advice = (
        f"{found:,} residuals are beyond ±{_OUTLIER:g}, where {expected:.1f} are expected. residuals() shows which."
    )
    advice += ' If they are no errors, try family="student-t".' * (is_real and not family.shape_advice)
    yield _finding("Outliers, over those expected", excess_of(found, expected, expected), _NOTABLE_OUTLIERS, advice)


def _along_predictor(fit: Fit, scored: QuantileResiduals, rng: np.random.Generator) -> Iterator[Finding]:
    """Test whether the mean or the spread of the residuals changes with the predictor.

    Rows are ordered by a draw from their cavity. The cavity's mean alone is negatively correlated with the response,
    and would show a false trend.
    """
    z = scored.scores
    cells = cells_of([rng.normal(scored.cavity_mean, scored.cavity_sd)], np.zeros(z.size, dtype=np.int64), _CELLS)
    advice = "The residuals rise and fall with the predictor. Try another link, a smooth or an interaction."
    yield _finding("Trend with the predictor", pattern_among(cells, z, 1), _NOTABLE_SHARE, advice)
    can_vary = any(auxiliary.keyword == "noise_formula" for auxiliary in fit.family.auxiliaries)
    usual = "The residuals' spread changes with the predictor. Try " + "a noise_formula, or " * can_vary
    advice = fit.family.spread_advice or usual + "another family."
    yield _finding("Spread with the predictor", pattern_among(cells, sizes_of(z), 1), _NOTABLE_SHARE, advice)


def _over_time(fit: Fit, table: Table) -> Iterator[Finding]:
    """Test each term of a survival model for an effect that changes with time."""
    if not (isinstance(fit.family, Survival) and fit.family.knows_event_times):
        return
    is_named = False
    for component, test in drifts(fit, table):
        if component is None:
            advice = "Together the effects change with time, though no one term stands out. Try a location-scale model."
            finding = _finding("GLOBAL", test, _NOTABLE_SHARE, advice)
            yield finding._replace(advice="") if is_named else finding
            continue
        name, (first, *others) = component.view.name, component.inputs
        remedy = "Split the rows into periods, with Surv(entry, exit, event), and let the term differ between them."
        if not others:
            is_factor = any(each.expression and each.kind == "level" for each in component.view.dimensions)
            column = f"C({first.text})" if is_factor and evaluate(first, table).kind == "number" else first.text
            remedy = f"Try tv({column})" + f", or strata({first.text})" * is_factor + "."
            remedy += "" if fit.family.spline or fit.family.is_partial else " The default class and 'cox' take tv()."
        yield (finding := _finding(name, test, _NOTABLE_SHARE, f"The effect of {name} changes with time. {remedy}"))
        is_named |= bool(finding.advice)


def _serial(fit: Fit, series: Series, scores_of: Callable[[Ints], Floats]) -> Iterator[Finding]:
    """Test the first `MOST_ROWS` of an order. A sample would leave out the neighbours of its rows."""
    rows = series.order[:MOST_ROWS]
    is_known = np.isfinite(z := scores_of(rows))
    if test := serial_test(z[is_known], series.groups[rows[is_known]]):
        time, group = series.time or "time", series.group
        remedy = f"add the term ar1({time}{f', group={group}, over=iid' * bool(group)})"
        if fit.family.is_least_squares:
            remedy = f'give correlation="ar1({time}{f"|{group}" * bool(group)})"'
        remedy = (
            f"If the trend is right, {remedy}"
            if series.time
            else f"If they are in order of time, number them and {remedy}"
        )
        advice = f"{series.name} leaves neighbouring residuals alike, so intervals are too narrow. {remedy}."
        yield _finding(series.name, test, _NOTABLE_CORRELATION, advice)


def _spatial(sites: Sites, z: Floats) -> Iterator[Finding]:
    if test := spatial_test(z, sites):
        remedy = f"Add a field, matern({', '.join(sites.columns)})."
        if len(sites.columns) == 1:
            remedy = f"Try bym2({sites.columns[0]}) or weaker priors for it, or spacetime() for a map that changes."
        elif sites.term:
            remedy = f"Try a finer basis or mesh for {sites.term}, or a field matern() beside it."
        advice = f"{sites.name} leaves neighbouring residuals alike, so intervals are too narrow. {remedy}"
        yield _finding(sites.name, test, _NOTABLE_CORRELATION, advice)


def _terms(fit: Fit, table: Table, z: Floats, seen: float) -> Iterator[dict[str, Any]]:
    """Test the residuals `z` (n,) along each term's covariates, for a basis too small or a line that should bend."""
    for component in components_of(fit, table, 0):
        block, name = component.placed.block, component.view.name
        numbers = [dimension for dimension in component.view.dimensions if dimension.kind == "number"]
        if not numbers or block.role == "random" or isinstance(block, TimeVarying):
            continue
        edf = float(fit.edf[component.placed.coefficients].sum()) if block.role == "smooth" else None
        test = _pattern_along(component, table, sizes_of(z) if component.placed.predictor else z, seen * (edf or 1) + 1)
        advice = f"The residuals bend along '{numbers[0].name}'. Try s({numbers[0].name}) in place of the term {name}."
        if block.role == "smooth":
            advice = f"The residuals have a pattern along {name}, whose k={block.basis_size} may be too small. "
            advice += "Try twice the k, or look for a missing term."
        finding = _finding(name, test, _NOTABLE_SHARE, advice)
        yield finding._asdict() | {"size": None if edf is None else block.size, "edf": edf}


def _pattern_along(component: Component, table: Table, z: Floats, used: float) -> Test:
    """Test the residuals `z` (n,) in cells of a component's covariates. The fit took `used` degrees of freedom."""
    coordinates, groups = [], np.zeros(len(table), dtype=np.int64)
    loadings: Floats | float = 1.0
    for dimension in component.view.dimensions:
        if dimension.expression is None:
            continue
        column = evaluate(dimension.expression, table)
        if dimension.kind == "number":
            coordinates.append(column.numbers())
        elif dimension.kind == "multiplier":
            loadings = column.numbers()
        else:
            groups = np.unique(column.values, return_inverse=True)[1]
    wanted = max(_CELLS_PER_FUNCTION * component.placed.block.basis_size, _CELLS)
    return pattern_among(cells_of(coordinates, groups, wanted), z, used, loadings)
