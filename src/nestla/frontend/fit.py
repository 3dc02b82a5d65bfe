"""This module defines `nestla.fit`, which fits a model given by a formula."""

from collections.abc import Mapping, Sequence
from typing import Any

from nestla.data.output import table_type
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
from nestla.formula.expressions import constants_among, names_in, on_one_clock
from nestla.frontend.classes import describe, in_memory, require_within_reach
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
            median), "bernoulli-marginal-slope", or a likelihood object such as `Quantile(0.9)`.
            "auto" chooses from the response, and the summary names its choice.
        link: "identity", "log", "logit", "probit", "cloglog", "inverse" or "inverse-squared". One in the formula takes
            priority.
        flexible_link: Whether to learn a monotone correction to the link.
        offset: A column added to the predictor.
        weights: A column that divides the dispersion of Gaussian, Gamma and Tweedie rows, and multiplies
            the log-likelihood of any others.
        frequencies: A column that says how many times each row counts.
        trials: A column of binomial trials.
        noise_formula: A right-hand side for the log of `sigma` or `phi`.
        noise_offset: A column added to that predictor, or to the slope of a score.
        zero_formula: A right-hand side for the logit of the probability of an extra zero, or of a hurdle's zero.
        formulas: A right-hand side for each parameter of the family that is named, as in `{"skew": "s(age)"}`.
        truncation: `(low, high)`, if only responses with `low < y <= high` could be seen. Each is a number, a column
            or None.
        correlation: That of Gaussian residuals within a subject: "ar1(visit|id)", "cs(visit|id)", "exp(time|id)" or
            "us(visit|id)".
        known_sd: A column of each row's residual standard deviation, as in a meta-analysis.
        survival_likelihood: For a `Surv` response: "transformation" (Royston-Parmar, the default), "cox",
            "weibull", "exponential", "location-scale", "marginal-slope", "latent" or "latent-binary".
        background_hazard: A column of each row's known hazard at its exit. The model is then of the excess hazard.
        baseline_target: "weibull" or "gompertz", the baseline of the latent classes.
        frailty_sd: A fixed standard deviation for the frailty of the latent and marginal-slope classes.
        z_column: A column of standard normal scores, for the marginal-slope classes.
        logslope_formula: A right-hand side for the signed slope of that score. The main one is the default.
        transformation_normal: Whether to learn a transformation that makes the response normal.
        terms: Effects to add to the main predictor as objects, such as a `CustomTerm`.
        priors: A prior for each coefficient or hyperparameter named. A number fixes a
            hyperparameter.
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
    inputs = request.inputs
    names, optional = names_in(*inputs), constants_among(*inputs)  # a name such as pi need not be a column
    data = within_reach(data, names, optional, max_driver_rows)
    with running(threads), opened(data, names, optional, max_driver_rows) as rows:
        table, observed, description = described(request, rows, notes := list[str]())
        fitted = fit_described(description, observed, threads, request.strategy)
    fitted.input_rows, fitted.max_driver_rows = len(table), max_driver_rows
    model = Model(fitted, formula, table_type(data) or "dict", notes, request.spellings(fitted.family))
    return model._holding(table, data) if isinstance(table, Table) else model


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
