"""`nestla.fit`."""

from collections.abc import Mapping
from typing import Any

from nestla.data.output import table_type
from nestla.data.table import Table
from nestla.errors import ModelValidationError, plural
from nestla.families.base import Family
from nestla.formula.family_choice import choose_family, guess_family
from nestla.formula.sides import RightSide, read_response
from nestla.model.description import Description
from nestla.model.rows import usable_rows
from nestla.results.fitting import fit_model
from nestla.results.model import Model
from nestla.runtime.threads import running
from nestla.syntax.expressions import CONSTANTS, names_in
from nestla.syntax.parser import parse, parse_right_side
from nestla.syntax.tree import Node, name


def fit(
    data: Any,
    formula: str,
    *,
    family: str | Family = "auto",
    link: str | None = None,
    offset: str | None = None,
    weights: str | None = None,
    frequencies: str | None = None,
    trials: str | None = None,
    noise_formula: str | None = None,
    noise_offset: str | None = None,
    priors: Mapping[str, object] | None = None,
    graphs: Mapping[str, Any] | None = None,
    hyperparameters: str | None = None,
    threads: int | None = None,
) -> Model:
    """Fit an additive mixed model, with its variances and smoothing parameters chosen by REML.

    Args:
        data: A pandas or polars DataFrame, a pyarrow Table, a dict of columns or a list of records.
        formula: For example `"y ~ treatment + s(age) + (1|site)"`.
        family: "gaussian", "binomial", "poisson", "nbinomial", "gamma", "beta", or a likelihood
            object. "auto" chooses from the response, and the summary names its choice.
        link: "identity", "log", "logit", "probit" or "cloglog". One in the formula takes priority.
        offset: A column added to the predictor.
        weights: A column that divides the dispersion of Gaussian and Gamma rows, and multiplies
            the log-likelihood of any others.
        frequencies: A column that says how many times each row counts.
        trials: A column of binomial trials.
        noise_formula: A right-hand side for the log of `sigma` or `phi`.
        noise_offset: A column added to that predictor.
        priors: A prior for each coefficient or hyperparameter named. A number fixes a
            hyperparameter.
        graphs: The graph for each name that the formula uses in `graph=`.
        hyperparameters: "optimize".
        threads: The most cores to use.
    """
    if hyperparameters not in (None, "optimize"):
        raise ModelValidationError(f"hyperparameters must be 'optimize', not {hyperparameters!r}.")
    if not isinstance(priors, Mapping | None):
        raise ModelValidationError("priors must map names to priors, as in {'x': GaussianPrior(0, 1)}.")
    response, counted, sides = _read_formulas(formula, noise_formula, offset, noise_offset)
    if counted and trials is not None:
        raise ModelValidationError("Give the trials through cbind() or trials=, not both.")
    weighting = _column(weights, "weights"), _column(frequencies, "frequencies")
    own = family.inputs if isinstance(family, Family) else ()
    inputs = [
        response,
        counted,
        _column(trials, "trials"),
        *own,
        *weighting,
        *(n for side in sides for n in side.inputs),
    ]

    with running(threads):
        table = Table.read(data, names_in(*filter(None, inputs)), optional=CONSTANTS)
        link, notes = sides[0].link or link, []
        observed, _ = usable_rows(table, names_in(*filter(None, (response, counted))), filter(None, weighting))
        if family is None or family == "auto":
            family = guess_family(response, observed, link, bool(sides[0].offsets), bool(counted or trials))
            notes.append(f"The {family} family was chosen from the response. Pass family= for another.")
        predictors = tuple(side.predictor(observed, graphs) for side in sides)
        description = Description(
            response, choose_family(family, link, counted or trials), predictors, *weighting, priors or {}
        )
        fitted = fit_model(description, observed, observed, threads)
    if len(observed) < len(table):
        notes.append(f"{plural(len(table) - len(observed), 'row')} left out, for a missing value or a weight of zero.")
    if noise_formula is not None:
        notes.append(
            f"The log of {description.family.dispersions[0].name} follows '{noise_formula}', in "
            "the terms marked 'scale:'."
        )
    return Model(
        fitted,
        formula,
        table_type(data) or "dict",
        notes,
        {text: term for side in sides for text, term in side.names.items()},
    )


def columns_named(formula: str, noise_formula: str | None) -> dict[str, bool]:
    """The columns that some formulas read, and for each whether it labels groups or levels."""
    response, counted, sides = _read_formulas(formula, noise_formula, None, None)
    labels = names_in(*(node for side in sides for node in side.labels))
    inputs = names_in(response, counted or response, *(node for side in sides for node in side.inputs))
    return {column: column in labels for column in inputs}


def _read_formulas(
    formula: str, noise_formula: str | None, offset: str | None, noise_offset: str | None
) -> tuple[Node, Node | None, list[RightSide]]:
    tree = parse(formula)
    if tree.kind != "~":
        raise tree.error("A formula needs a response and a '~', as in 'y ~ x'.")
    sides = [RightSide.read(tree.args[1])]
    if noise_formula is not None:
        sides.append(RightSide.read(parse_right_side(noise_formula), "scale:"))
    elif noise_offset is not None:
        raise ModelValidationError("noise_offset needs a noise_formula, if only '1'.")
    for side, column in zip(sides, (_column(offset, "offset"), _column(noise_offset, "noise_offset")), strict=False):
        side.offsets += filter(None, [column])
    return *read_response(tree.args[0]), sides


def _column(column: object, keyword: str) -> Node | None:
    if not isinstance(column, str | None):
        raise ModelValidationError(f"{keyword} must be the name of a column, not a {type(column).__name__}.")
    return None if column is None else name(column)
