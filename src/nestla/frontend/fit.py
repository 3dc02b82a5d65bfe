"""This module defines `nestla.fit`, which fits a model given by a formula."""

from collections.abc import Mapping, Sequence
from typing import Any

from nestla.data.output import row_index, table_type
from nestla.data.source import Source
from nestla.data.spark.reading import opened, within_reach
from nestla.data.spark_frames import MAX_DRIVER_ROWS
from nestla.data.table import Table
from nestla.engines.fitting.fit import Fit
from nestla.engines.fitting.growth import Precedent
from nestla.engines.fitting.joint import fit_submodels
from nestla.engines.fitting.stages import fit_model
from nestla.errors import plural
from nestla.families.base import Family
from nestla.formula.expressions import on_one_clock
from nestla.frontend.classes import describe, require_within_reach
from nestla.frontend.memory import in_memory
from nestla.frontend.request import Request
from nestla.frontend.restrictions import Truncation
from nestla.model.description import Description
from nestla.model.joint.learning import tags_in
from nestla.model.usable_rows import usable_rows
from nestla.numerics.runtime.threads import running
from nestla.results.model import Model
from nestla.terms.base import Term


def fit(
    data: Any,
    formula: str,
    *,
    family: str | Family = "auto",
    link: str | None = None,
    flexible_link: bool | None = None,
    offset: str | None = None,
    weights: str | None = None,
    frequencies: str | None = None,
    trials: str | None = None,
    noise_formula: str | None = None,
    noise_offset: str | None = None,
    zero_formula: str | None = None,
    formulas: Mapping[str, str] | None = None,
    truncation: Truncation | None = None,
    correlation: str | None = None,
    known_sd: str | None = None,
    survival_likelihood: str | None = None,
    background_hazard: str | None = None,
    baseline_target: str | None = None,
    frailty_sd: float | None = None,
    z_column: str | None = None,
    logslope_formula: str | None = None,
    transformation_normal: bool | None = None,
    terms: Term | Sequence[Term] = (),
    priors: Mapping[str, object] | None = None,
    graphs: Mapping[str, Any] | None = None,
    matrices: Mapping[str, Any] | None = None,
    hyperparameters: str | None = None,
    method: str | None = None,
    ddf: str | None = None,
    cluster: str | None = None,
    robust: bool | None = None,
    max_driver_rows: int = MAX_DRIVER_ROWS,
    threads: int | None = None,
) -> Model:
    """Fit an additive mixed model, with its variances and smoothing parameters chosen by REML.

    Args:
        data: A pandas or polars DataFrame, a pyarrow Table, a dict of columns, a list of records or a Spark frame.
        formula: For example `"y ~ treatment + s(age) + (1|site)"`, or `"Surv(time, event) ~ s(age)"`.
        family: "gaussian", "binomial", "poisson", "nbinomial", "gamma", "beta", "student-t", "tweedie",
            "zero-inflated-poisson", "zero-inflated-nbinomial", "hurdle-poisson", "hurdle-nbinomial", "hurdle-gamma",
            "hurdle-lognormal", "beta-binomial", "nbinomial1", "com-poisson", "quasipoisson", "quasibinomial",
            "ordered-beta", "lognormal", "inverse-gaussian", "shash", "gev", "ordinal", "multinomial", "quantile" (the
            median), "bernoulli-marginal-slope", or a likelihood object such as `Quantile(0.9)`. "auto" chooses from the
            response, and the summary names its choice. It is binomial for 0 or 1, or with trials; Poisson for counts
            with a log link or an exposure, which is an offset that takes a log or is named like `log_area`; Gamma for
            other positive numbers with a log link; and otherwise Gaussian. It asks for a family if the response is
            whole numbers with any other offset, fractional counts with an offset, proportions whose weights could be
            their trials, or 0 or 1 with an offset when neither that nor the link is for probabilities.
        link: "identity", "log", "logit", "probit", "cloglog", "inverse" or "inverse-squared". One in the formula takes
            priority. If the link does not keep the mean in range, as a binomial's log does not, a best fit on the edge
            of that range is an error.
        flexible_link: Whether to learn a monotone correction to the link. A first fit without it places the knots,
            evenly between the 1% and 99% quantiles of the predictor. If the only covariate is in a smooth, nothing but
            the penalties tells the two apart, and there is a warning. Its three penalties can stand in for each other,
            so their separate values mean little.
        offset: A column added to the predictor.
        weights: A column that divides the dispersion of Gaussian, Gamma and Tweedie rows, and multiplies the
            log-likelihood of any others. Weights that turn a fractional response into whole counts are trials or
            exposures. The fit is then that of the counts, and so are residuals, simulations and limits for a new
            response, which need the weights. Counts that are up to 2% from whole are rounded, with a warning.
        frequencies: A column that says how many times each row counts.
        trials: A column of binomial trials.
        noise_formula: A right-hand side for the log of `sigma` or `phi`. A Gaussian's or Student-t's `sigma` is
            `exp(η)` plus a floor, which keeps the fit finite where rows have no noise. The floor is a millionth of the
            `sigma` that the model has without this formula. If some responses are tied, it is at least 3% of the
            smallest gap between the others, or 3% of that `sigma` if this is less. If the terms leave no noise at all,
            the floor is that `sigma` itself, and the formula's coefficients get a warning and no intervals.
        noise_offset: A column added to that predictor, or to the slope of a score.
        zero_formula: A right-hand side for the logit of the probability of an extra zero, or of a hurdle's zero.
        formulas: A right-hand side for each parameter of the family that is named, as in `{"skew": "s(age)"}`.
        truncation: `(low, high)`, if only responses with `low < y <= high` could be seen. Each is a number, a column
            or None.
        correlation: That of Gaussian residuals within a subject: "ar1(visit|id)", "cs(visit|id)", "exp(time|id)" or
            "us(visit|id)".
        known_sd: A column of each row's residual standard deviation, as in a meta-analysis.
        survival_likelihood: For a `Surv` response: "transformation" (Royston-Parmar, the default), "cox", "weibull",
            "exponential", "location-scale", "marginal-slope", "latent" or "latent-binary". Except in a Cox model,
            heavily tied times are read as intervals. That is when most of the d events share their time, on average
            with at least `max(0.3 √d, 1.5)` others, among at most 1,000 distinct times with none at 0.
        background_hazard: A column of each row's known hazard at its exit. The model is then of the excess hazard.
        baseline_target: "weibull" or "gompertz", the baseline of the latent classes. The first is
            `t^exp(baseline:log_shape)`, with a N(0, 10²) prior on the log shape. The second is `(exp(a t) - 1)/a`, with
            `a` as `baseline:growth`. If all rows of a latent-binary model share one window, it is `t`.
        frailty_sd: A fixed standard deviation for the frailty of the latent and marginal-slope classes. Without it, a
            latent model's `frailty:log_sd` has a N(log 0.5, 1) prior, since data say little about it. A marginal slope
            is divided by `√(1 + frailty_sd²)`.
        z_column: A column of standard normal scores, for the marginal-slope classes. It cannot be in either formula.
            There is a warning if its mean or sd is off by more than `max(0.1, 4/√n)`.
        logslope_formula: A right-hand side for the signed slope of that score. The main one is the default.
        transformation_normal: Whether to learn a transformation that makes the response normal. It has 10 interior
            knots, at quantiles that crowd towards the tails, and the penalty `curvature-change`. `timewiggle()` changes
            those.
        terms: Effects to add to the main predictor as objects, such as a `CustomTerm`.
        priors: A prior for each coefficient or hyperparameter named. A number fixes a hyperparameter. A warning names a
            prior that is over about three combined standard deviations from the data. A default prior is named only if
            it also moves the estimate by half a standard error.
        graphs: The graph for each name that the formula uses in `graph=`.
        matrices: The labelled matrix, or the `pedigree`, for each name that the formula uses in `related()`.
        hyperparameters: "optimize" is REML. "integrate" averages over their posterior.
        method: "reml", the default, or "ml" for maximum likelihood.
        ddf: "satterthwaite", the default, or "kenward-roger", for the degrees of freedom of a Gaussian model.
        cluster: A column of clusters, for sandwich standard errors. `cluster(id)` in the formula does the same.
        robust: Whether to give sandwich standard errors with each row as a cluster.
        max_driver_rows: A Spark frame with more rows than this is fitted by the executors, where it lies.
        threads: The most cores to use.
    """
    request = Request.read(
        formula, family=family, link=link, flexible_link=flexible_link, offset=offset, weights=weights,
        frequencies=frequencies, trials=trials, noise_formula=noise_formula, noise_offset=noise_offset,
        formulas=formulas, truncation=truncation,
        zero_formula=zero_formula, survival_likelihood=survival_likelihood, baseline_target=baseline_target,
        background_hazard=background_hazard,
        frailty_sd=frailty_sd, z_column=z_column, logslope_formula=logslope_formula,
        transformation_normal=transformation_normal, terms=terms, priors=priors, graphs=graphs,
        correlation=correlation, known_sd=known_sd, matrices=matrices,
        hyperparameters=hyperparameters, method=method, ddf=ddf, cluster=cluster, robust=robust,
    )  # fmt: skip
    data = within_reach(data, *request.columns, max_driver_rows)
    with running(threads), opened(data, *request.columns, max_driver_rows) as rows:
        table, observed, description = described(request, rows, notes := list[str]())
        fitted = fit_described(description, observed, threads, request.strategy)
    return as_model(fitted, request, formula, data, table, notes, max_driver_rows)


def as_model(
    fitted: Fit, request: Request, formula: str, data: Any, table: Source, notes: list[str], max_driver_rows: int
) -> Model:
    """Return the model that users see. It holds the `table` that was read from `data`, if that is in memory."""
    fitted.input_rows, fitted.max_driver_rows = len(table), max_driver_rows
    model = Model(fitted, formula, table_type(data) or "dict", notes, request.spellings(fitted.family))
    return model._holding(table, row_index(data, len(table))) if isinstance(table, Table) else model


def fit_described(
    description: Description,
    observed: Source,
    threads: int | None,
    strategy: str | None,
    precedent: Precedent | None = None,
) -> Fit:
    """Fit one response. Tagged effects make it a joint model with one submodel."""
    if tags_in(alone := {"": description}):
        tables = {"": in_memory(observed, "A tag, as in (1|p|g),")}
        return fit_submodels(alone, tables, {}, threads, strategy).submodels[""]
    return fit_model(description, observed, observed, threads, strategy, precedent=precedent)


def described(request: Request, rows: Source, notes: list[str]) -> tuple[Source, Source, Description]:
    """Return the rows as the model reads them, those that it can fit, and its description. Remarks go to `notes`."""
    table = on_one_clock(rows, request.inputs)
    require_within_reach(request, table)
    observed, _ = usable_rows(table, request.outcomes, request.weighting)
    if left_out := len(table) - len(observed):
        notes.append(f"{plural(left_out, 'row')} left out, for a missing value or a weight of zero.")
    return table, observed, describe(request, observed, notes)
