"""The last two parts of a saved model, its posterior and its report, and how the four parts make a fit."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from nestla.engines.fitting.adjustment import Adjustment
from nestla.engines.fitting.detached import fit_from_sums
from nestla.engines.fitting.fit import Conventions, Explained, Fit, FitRecord
from nestla.engines.fitting.integrated import STRATEGIES, HyperMixture, IntegratedFit
from nestla.engines.fitting.sandwich import Sandwich
from nestla.engines.fitting.separation import Separation
from nestla.engines.inla.integration import SCORES
from nestla.engines.laplace.correction import ThetaUncertainty
from nestla.engines.laplace.ml import Maximum
from nestla.engines.likelihoods.base import QuadraticApproximation
from nestla.model.aliasing import Aliasing
from nestla.model.covariates import CovariateSummary
from nestla.model.problem import System, Totals
from nestla.model.structure import Structure
from nestla.numerics.arrays import Floats, require, require_shape
from nestla.numerics.runtime.trace import Event
from nestla.storage.baseline import STEP_BASELINE, read_baseline
from nestla.storage.ordering import Sparsity, Sums, TermOrder
from nestla.storage.schema import (
    COUNT,
    EXTENDED,
    FLAG,
    INDICES,
    MATRIX,
    NUMBER,
    POSITIVE,
    TEXT,
    VECTOR,
    Fields,
    ListOf,
    Named,
    Record,
    choice,
    itself,
    section,
    whole,
)
from nestla.storage.structure import LEARNED_STATE, SPECIFICATION, read_structure
from nestla.storage.values import NAMES


class Formula(NamedTuple):
    """What a model of the formula API has beside its fit. `terms` maps each term's text to its short names."""

    text: str
    trained_on: str
    terms: dict[str, list[str]]


class SavedModel(NamedTuple):
    fit: Fit
    formula: Formula | None = None
    notes: tuple[str, ...] = ()


class MixtureComponent(NamedTuple):
    weight: float
    theta: Mapping[str, float]
    sums: Sums


def by_name(fit: Fit, values: Any) -> dict[str, Any]:
    """Return the items of a sequence that has one for each hyperparameter, by name."""
    return {parameter.name: item for parameter, item in zip(fit.structure.parameters, values, strict=True)}


def in_order(structure: Structure, named: Mapping[str, Any], *shape: int) -> Floats:
    """Return an array of shape (m, *shape), from an item of that shape for each hyperparameter's name."""
    names = [parameter.name for parameter in structure.parameters]
    require(named.keys() == set(names), "the names of the hyperparameters are not the model's")
    require(all(np.shape(item) == shape for item in named.values()), "a hyperparameter has too many or too few values")
    return np.array([named[name] for name in names], dtype=np.float64).reshape(len(names), *shape)


def _component(fit: Fit, weight: float, theta: Floats, quadratic: QuadraticApproximation) -> MixtureComponent:
    return MixtureComponent(weight, by_name(fit, theta), TermOrder(fit.structure).sums(fit.problem.pattern, quadratic))


def peak(fit: Fit) -> MixtureComponent:
    return _component(fit, 1.0, fit.theta, fit.mode.point.quadratic)


def _components(fit: Fit) -> list[MixtureComponent]:
    if not isinstance(fit, IntegratedFit):
        return [peak(fit)]
    return [_component(fit, *own) for own in zip(fit.weights, fit.thetas, fit.mixture.quadratics, strict=True)]


def _if_integrated(fit: Fit) -> Fit | None:
    return fit if isinstance(fit, IntegratedFit) else None


COMPONENT = Record(
    "component",
    MixtureComponent,
    lambda f: MixtureComponent(
        f["weight"],
        f["hyperparameters"],
        Sums(f["point"], f["log_likelihood"], f["gradient"], f["information_columns"], f["information_entries"]),
    ),
    "The log-likelihood to second order at a `point`, which is measured from the prior mean. With the prior at these "
    "values of θ, it gives a normal posterior.",
    weight=NUMBER(lambda component: component.weight),
    hyperparameters=Named(NUMBER)(lambda component: component.theta),
    point=VECTOR(lambda component: component.sums.point),
    log_likelihood=NUMBER(lambda component: component.sums.value),
    gradient=VECTOR(lambda component: component.sums.gradient),
    information_columns=MATRIX(lambda component: component.sums.columns),
    information_entries=VECTOR(lambda component: component.sums.entries),
)
SPARSITY = Record(
    "sparsity",
    Sparsity,
    lambda f: Sparsity(f["whole_columns"], f["rows"], f["columns"]),
    "The columns of the information that are stored whole, and the places of its other entries, each listed once.",
    whole_columns=INDICES(lambda sparsity: sparsity.whole),
    rows=INDICES(lambda sparsity: sparsity.rows),
    columns=INDICES(lambda sparsity: sparsity.cols),
)
_SYMMETRIC = Record(
    "symmetric_matrix",
    Sums,
    lambda f: Sums(np.zeros(len(f["columns"])), 0.0, np.zeros(len(f["columns"])), f["columns"], f["entries"]),
    "It has the `sparsity` of the information.",
    columns=MATRIX(lambda sums: sums.columns),
    entries=VECTOR(lambda sums: sums.entries),
)


def _symmetric(fit: Fit, matrix: Floats) -> Sums:
    return TermOrder(fit.structure).sums(fit.problem.pattern, fit.mode.point.quadratic._replace(hessian=matrix))


_COVARIANCE = section(
    "hyperparameter_covariance",
    "It is RRᵀ, for the rows of R in `root`. `coefficient_shifts` is dx/dθ times R. Along column j of R the "
    "information changes by the `information_derivatives`, weighted by column j of `information_steps`, and in a "
    "Gaussian model also with its variance.",
    root=Named(VECTOR)(lambda fit: by_name(fit, fit.record.theta_uncertainty.theta)),
    coefficient_shifts=MATRIX(lambda fit: fit.record.theta_uncertainty.x[TermOrder(fit.structure).places]),
    information_derivatives=ListOf(_SYMMETRIC)(
        lambda fit: [_symmetric(fit, own) for own in fit.record.theta_uncertainty.hessians], default=()
    ),
    information_steps=ListOf(VECTOR)(lambda fit: list(fit.record.theta_uncertainty.hessian_steps), default=()),
)
_SANDWICH = section(
    "sandwich",
    "It is the covariance of the scores less the information, among the coefficients and the family's hyperparameters.",
    coefficients=_SYMMETRIC(lambda fit: _symmetric(fit, fit.record.sandwich.coefficients)),
    mixed=MATRIX(lambda fit: fit.record.sandwich.mixed[TermOrder(fit.structure).places]),
    hyperparameters=MATRIX(lambda fit: fit.record.sandwich.auxiliaries),
)
_ADJUSTMENT = section(
    "adjustment",
    "The covariance gains LELᵀ, for the `excess` E. The rows of L are those of `coefficients` and `hyperparameters`. "
    "A sandwich over `clusters` has independent `errors` in E, which give its degrees of freedom.",
    coefficients=MATRIX(lambda fit: fit.record.adjustment.loadings[TermOrder(fit.structure).places]),
    hyperparameters=Named(VECTOR)(lambda fit: by_name(fit, fit.record.adjustment.loadings[fit.x.size :])),
    excess=MATRIX(lambda fit: fit.record.adjustment.excess),
    errors=ListOf(MATRIX)(lambda fit: list(fit.record.adjustment.errors)),
    clusters=COUNT(lambda fit: fit.record.adjustment.clusters),
)
_CONVENTIONS = Record(
    "conventions",
    Conventions,
    lambda f: Conventions(
        f["known_hyperparameters"], f["expected_mean"], f["held_effects"], f["whole_smooth_tests"], f["stratum_offsets"]
    ),
    "A new fit has none of them. Limits take the hyperparameters as known; an integrated `mean` is an expectation; "
    "averages hold random effects at their estimates; a smooth's test has one variance; the offsets between "
    "strata are shown as effects.",
    known_hyperparameters=FLAG(lambda conventions: conventions.takes_theta_as_known),
    expected_mean=FLAG(lambda conventions: conventions.mean_is_expectation),
    held_effects=FLAG(lambda conventions: conventions.holds_random_effects),
    whole_smooth_tests=FLAG(lambda conventions: conventions.tests_smooths_whole),
    stratum_offsets=FLAG(lambda conventions: conventions.shows_stratum_offsets),
)
_INTEGRATION = section(
    "integration",
    "`quantiles` are those of θ at 361 even normal scores from -4.5 to 4.5. `skewness` is each reported coefficient's "
    "third cumulant over the cube of its variance.",
    peak=COMPONENT(peak),
    log_marginal_likelihood=NUMBER(lambda fit: fit.mixture.log_marginal_likelihood),
    latent_strategy=choice(*STRATEGIES)(lambda fit: fit.mixture.strategy),
    quantiles=Named(VECTOR)(lambda fit: by_name(fit, fit.mixture.quantiles.T)),
    skewness=VECTOR(lambda fit: fit.label_thirds),
)
POSTERIOR = section(
    "posterior",
    "It has one component unless there is an `integration`. Without `joint_mode`, some coefficients maximise a "
    "marginal likelihood, and `laplace_correction` is what its log has beyond Laplace's value for the component.",
    components=ListOf(COMPONENT, 1)(_components),
    sparsity=SPARSITY(lambda fit: TermOrder(fit.structure).sparsity(fit.problem.pattern)),
    hyperparameter_covariance=(_COVARIANCE | None)(lambda fit: fit.record.theta_uncertainty and fit),
    sandwich=(_SANDWICH | None)(lambda fit: fit.record.sandwich and fit, default=None),
    adjustment=(_ADJUSTMENT | None)(lambda fit: fit.record.adjustment and fit, default=None),
    conventions=_CONVENTIONS(lambda fit: fit.record.conventions, default=Conventions(True, True, True, True, True)),
    integration=(_INTEGRATION | None)(_if_integrated),
    baseline=(STEP_BASELINE | None)(lambda fit: fit.record.baseline and fit, default=None),
    joint_mode=FLAG(lambda fit: fit.record.is_joint_mode),
    laplace_correction=NUMBER(lambda fit: fit.mode.correction, default=0.0),
)

_SEPARATION = Record(
    "separation",
    Separation,
    lambda f: Separation(list(f["coefficients"]), f["message"]),
    coefficients=NAMES(lambda separation: separation.names),
    message=TEXT(lambda separation: separation.message),
)
_MAXIMUM = Record(
    "maximum",
    Maximum,
    lambda f: Maximum(f["log_likelihood"], f["parameters"]),
    "It is the maximised likelihood, with the random effects integrated out. Least squares can find it from the sums.",
    log_likelihood=EXTENDED(lambda maximum: maximum.log_likelihood),
    parameters=EXTENDED(lambda maximum: maximum.parameter_count),
)
_EVENT = Record(
    "event",
    Event,
    lambda f: Event(f["type"], f["message"], f["log_marginal_likelihood"]),
    type=TEXT(lambda event: event.kind),
    message=TEXT(lambda event: event.message),
    log_marginal_likelihood=EXTENDED(lambda event: event.log_marginal_likelihood),
)
_INTEGRATION_REPORT = section(
    "integration_report",
    "`optimised` are the estimates from which it started. `active_bounds` are those that shape a posterior.",
    priors=Named(TEXT)(lambda fit: fit.mixture.priors),
    optimised=Named(EXTENDED)(lambda fit: fit.mixture.optimised),
    active_bounds=NAMES(lambda fit: fit.mixture.active_bounds),
)
_COVARIATE = Record(
    "covariate_summary",
    CovariateSummary,
    lambda f: CovariateSummary(f["mean"], f["sd"], f["least"], f["greatest"], f["date"]),
    "It describes a column over the training rows, for marginal means. Dates are counted in days.",
    mean=EXTENDED(lambda summary: summary.mean),
    sd=EXTENDED(lambda summary: summary.sd),
    least=NUMBER(lambda summary: summary.low),
    greatest=NUMBER(lambda summary: summary.high),
    date=FLAG(lambda summary: summary.is_date),
)
_EXPLAINED = Record(
    "explained",
    Explained,
    lambda f: Explained(f["r_squared"], f["icc"]),
    r_squared=Named(EXTENDED)(lambda explained: explained.r_squared),
    icc=Named(EXTENDED)(lambda explained: explained.icc),
)


def _on_boundary(saved: SavedModel) -> list[str]:
    return [name for name, is_stuck in by_name(saved.fit, saved.fit.record.at_boundary).items() if is_stuck]


REPORT = section(
    "report",
    "`log_constant` is the part of the log-likelihood that no parameter changes, which the components leave out.",
    rows=whole(1)(lambda saved: saved.fit.problem.totals.rows),
    total_frequency=POSITIVE(lambda saved: saved.fit.problem.totals.frequency),
    log_constant=NUMBER(lambda saved: saved.fit.problem.totals.log_constant),
    deviance=EXTENDED(lambda saved: saved.fit.deviance),
    maximum=(_MAXIMUM | None)(lambda saved: saved.fit.maximum, default=None),
    evaluations=COUNT(lambda saved: saved.fit.record.evaluations),
    newton_iterations=COUNT(lambda saved: saved.fit.mode.iterations),
    exact_optimum=FLAG(lambda saved: saved.fit.record.is_exact_optimum),
    on_boundary=NAMES(_on_boundary),
    separation=(_SEPARATION | None)(lambda saved: saved.fit.record.separation),
    integration=(_INTEGRATION_REPORT | None)(lambda saved: _if_integrated(saved.fit)),
    notes=NAMES(lambda saved: saved.notes),
    warnings=NAMES(lambda saved: saved.fit.record.warnings),
    estimator_notes=NAMES(lambda saved: saved.fit.record.estimator_notes),
    trace=ListOf(_EVENT)(lambda saved: saved.fit.trace),
    covariates=Named(_COVARIATE)(lambda saved: saved.fit.record.covariates, default={}),
    explained=(_EXPLAINED | None)(lambda saved: saved.fit.record.explained, default=None),
    concordance=(EXTENDED | None)(lambda saved: saved.fit.record.concordance, default=None),
)
FORMULA = Record(
    "formula",
    Formula,
    lambda f: Formula(f["text"], f["table_type"], {text: list(names) for text, names in f["term_names"].items()}),
    "It is kept to be shown, and is not parsed again.",
    text=TEXT(lambda formula: formula.text),
    table_type=choice("dict", "numpy", "pandas", "polars", "pyarrow")(lambda formula: formula.trained_on),
    term_names=Named(NAMES)(lambda formula: formula.terms),
)


def _read_model(f: Fields) -> SavedModel:
    structure = read_structure(f["specification"], learned := f["learned_state"])
    require(structure.description.submodel is None, "a submodel needs its joint model")
    fit = read_fit(structure, read_aliasing(structure, learned), learned, f["posterior"], f["report"])
    return SavedModel(fit, f["formula"], f["report"]["notes"])


def read_fit(structure: Structure, aliasing: Aliasing, learned: Fields, posterior: Fields, report: Fields) -> Fit:
    """Return the fit of a structure, from the sections of its file."""
    order, components, integration = TermOrder(structure), posterior["components"], posterior["integration"]
    is_integrated = structure.description.is_integrated
    require(is_integrated == bool(integration) == bool(report["integration"]), "only some parts are of an integration")
    require(is_integrated or len(components) == 1, "only an integration has several components")
    require(abs(sum(own.weight for own in components) - 1) < 1e-6, "the components' weights do not sum to 1")
    every = [integration["peak"], *components] if integration else components
    thetas = np.array([in_order(structure, own.theta) for own in every])
    _require_finite_values(structure, thetas)
    pattern, quadratics = order.quadratics(posterior["sparsity"], [*(own.sums for own in every), *_matrices(posterior)])
    quadratics, matrices = quadratics[: len(every)], [own.hessian for own in quadratics[len(every) :]]

    system, record = System(structure, pattern, aliasing, read_totals(report)), read_record(structure, learned, report)
    record = record._replace(conventions=posterior["conventions"], is_joint_mode=posterior["joint_mode"])
    record = record._replace(**_uncertainty(system, order, posterior, matrices))
    record = record._replace(baseline=read_baseline(structure, posterior["baseline"]))
    mixture = integration and _mixture(structure, posterior, report["integration"], thetas[1:], quadratics[1:])
    kept = report["newton_iterations"], posterior["laplace_correction"]
    fit = fit_from_sums(system, quadratics[0], thetas[0], *kept, record, mixture)
    fit.deviance, fit.trace, fit.reading = report["deviance"], report["trace"], learned["reading"]
    fit.maximum = report["maximum"]
    if isinstance(fit, IntegratedFit):
        require_shape(integration["skewness"], fit.label_count)
        fit.label_thirds = integration["skewness"]
    require(np.isfinite(fit.log_marginal_likelihood) and np.isfinite(fit.x).all(), "the posterior is not finite")
    return fit


def read_totals(report: Fields) -> Totals:
    return Totals(report["rows"], report["total_frequency"], report["log_constant"])


def _require_finite_values(structure: Structure, thetas: Floats) -> None:
    for parameter, theta in zip(structure.parameters, thetas.T, strict=True):
        is_finite = parameter.matrix or np.isfinite(parameter.scale.natural(theta)).all()
        require(is_finite, f"the value of '{parameter.name}' is not finite")


def read_aliasing(structure: Structure, learned: Fields) -> Aliasing:
    """Return the aliased coefficients, and settle the structure's center around them."""
    order = TermOrder(structure)
    aliased, vectors = order.places[learned["aliased"]], (learned["null_vector"], learned["vague_inflation"])
    require(np.isin(aliased, structure.prior_pattern.flat).all(), "a coefficient with a prior cannot be aliased")
    structure.settle_center(aliased)
    return Aliasing(aliased, *(None if vector is None else order.in_engine(vector) for vector in vectors))


def _matrices(posterior: Fields) -> list[Sums]:
    """Return the matrices that share the sparsity of the information, with that of any sandwich last."""
    covariance, sandwich = posterior["hyperparameter_covariance"], posterior["sandwich"]
    return [
        *(covariance["information_derivatives"] if covariance else ()),
        *([sandwich["coefficients"]] if sandwich else ()),
    ]


def _uncertainty(system: System, order: TermOrder, posterior: Fields, matrices: list[Floats]) -> dict[str, Any]:
    """Return the fields of the fit's record from which its standard errors come, given its `_matrices`."""
    found: dict[str, Any] = {}
    if own := posterior["sandwich"]:
        count, mixed = len(system.response.parameters), order.in_engine(own["mixed"])
        require_shape(mixed, system.pattern.size, count)
        require_shape(own["hyperparameters"], count, count)
        found["sandwich"] = Sandwich(matrices.pop(), mixed, own["hyperparameters"])
    if own := posterior["adjustment"]:
        loadings = order.in_engine(own["coefficients"])
        count = loadings.shape[1]
        for matrix in (own["excess"], *own["errors"]):
            require_shape(matrix, count, count)
        loadings = np.vstack([loadings, in_order(system.structure, own["hyperparameters"], count)])
        errors = np.reshape(own["errors"], (len(own["errors"]), count, count))
        found["adjustment"] = Adjustment(loadings, own["excess"], errors, own["clusters"])
    if own := posterior["hyperparameter_covariance"]:
        shifts = order.in_engine(own["coefficient_shifts"])
        root, hessians = (
            in_order(system.structure, own["root"], shifts.shape[1]),
            np.reshape(matrices, (len(matrices), system.pattern.length)),
        )
        steps = np.reshape(own["information_steps"], (len(matrices), shifts.shape[1]))
        found["theta_uncertainty"] = ThetaUncertainty(root, shifts, hessians, steps)
    return found


def read_record(structure: Structure, learned: Fields, report: Fields) -> FitRecord:
    at_boundary = np.array([parameter.name in report["on_boundary"] for parameter in structure.parameters], dtype=bool)
    require(
        {p.name for p in structure.parameters} >= {*report["on_boundary"]},
        "an unknown hyperparameter is on its boundary",
    )
    return FitRecord(
        column_names=list(learned["columns"]),
        zones=learned["time_zones"],
        at_boundary=at_boundary,
        evaluations=report["evaluations"],
        is_exact_optimum=report["exact_optimum"],
        separation=report["separation"],
        warnings=report["warnings"],
        estimator_notes=report["estimator_notes"],
        covariates=report["covariates"],
        explained=report["explained"],
        concordance=report["concordance"],
    )


def _mixture(
    structure: Structure, posterior: Fields, report: Fields, thetas: Floats, quadratics: list[QuadraticApproximation]
) -> HyperMixture:
    integration = posterior["integration"]
    quantiles = in_order(structure, integration["quantiles"], SCORES.size)
    _require_finite_values(structure, quantiles.T)
    is_free = [parameter.is_free for parameter in structure.parameters]
    require((quantiles[is_free, -1] > quantiles[is_free, 0]).all(), "the quantiles do not increase")
    return HyperMixture(
        weights=np.array([own.weight for own in posterior["components"]], dtype=np.float64),
        thetas=thetas,
        quadratics=quadratics,
        log_marginal_likelihood=integration["log_marginal_likelihood"],
        quantiles=quantiles.T,
        strategy=integration["latent_strategy"],
        priors=report["priors"],
        optimised=report["optimised"],
        active_bounds=list(report["active_bounds"]),
    )


MODEL = Record(
    "model",
    SavedModel,
    _read_model,
    "A declarative result has no `formula`.",
    formula=(FORMULA | None)(lambda saved: saved.formula),
    specification=SPECIFICATION(lambda saved: saved.fit.structure),
    learned_state=LEARNED_STATE(lambda saved: saved.fit),
    posterior=POSTERIOR(lambda saved: saved.fit),
    report=REPORT(itself),
)
